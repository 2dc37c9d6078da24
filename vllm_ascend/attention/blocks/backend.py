"""Attends to chosen blocks with the fused operator, for which each row is a request of its own."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from torch import Tensor

from vllm_ascend.attention.backend import Step
from vllm_ascend.attention.blocks.kernels.choice import choose_blocks
from vllm_ascend.attention.dense.base import DenseBackend
from vllm_ascend.attention.dense.fused import (
    FusedAttention,
    FusedMetadata,
    FusedMetadataBuilder,
    capture_attention,
    fused_attention,
)
from vllm_ascend.attention.latent.sparse import Batch, best_keys
from vllm_ascend.device.chips import BLOCK_SIZE, MAX_REQUESTS
from vllm_ascend.graph.acl_graph import AclGraph, weak_ref


@dataclass(kw_only=True)
class BlockSparseMetadata(FusedMetadata):
    num_blocks: int  # The most that a row attends to, with its own.

    @functools.cached_property
    def long_requests(self) -> tuple[int, int]:
        """The requests up to the last with more blocks than that, and their rows.

        vLLM puts prompts after decodes, so a short prompt is usually not among them.
        """
        query_ends, kv_lens, _ = self.real_requests()
        (too_long,) = np.nonzero(np.array(kv_lens) > self.num_blocks * BLOCK_SIZE)
        if not len(too_long):
            return 0, 0
        return int(too_long[-1]) + 1, query_ends[too_long[-1]]

    @functools.cached_property
    def short_arguments(self) -> dict[str, Any]:
        """The operator's arguments for the other requests, which keep all their keys."""
        num_long, _ = self.long_requests
        return self.real_requests().part(num_long).arguments()

    def row_arguments(self, rows: range) -> dict[str, Any]:
        """Its lengths for rows as requests. Padding gets one key, so that its output is finite."""

        def make() -> dict[str, Any]:
            kv_lens = self._row_lens[rows.start : rows.stop]
            return {
                "actual_seq_lengths": list(range(1, len(rows) + 1)),
                "actual_seq_lengths_kv": kv_lens + [1] * (len(rows) - len(kv_lens)),
            }

        return self.once(rows, make)

    @functools.cached_property
    def _row_lens(self) -> list[int]:
        query_ends, kv_lens, _ = self.real_requests()
        shifts = np.repeat(np.subtract(kv_lens, query_ends), np.diff(query_ends, prepend=0))
        # A dummy request may have more rows than the model has positions.
        positions = (np.arange(query_ends[-1]) + shifts).clip(min=0)
        earlier_blocks, own_keys = np.divmod(positions, BLOCK_SIZE)
        return (earlier_blocks.clip(max=self.num_blocks - 1) * BLOCK_SIZE + own_keys + 1).tolist()


class BlockSparseMetadataBuilder(FusedMetadataBuilder):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        num_blocks = self.vllm_config.model_config.hf_text_config.index_topk_blocks
        self._make_metadata = functools.partial(BlockSparseMetadata, num_blocks=num_blocks)


@dataclass
class Index:
    """What a layer's indexer scores in a step."""

    signed_query: Tensor  # Each row's query and its negative.
    key_cache: Tensor
    step: Step

    def row_table(self, num_reqs: int, num_rows: int, num_blocks: int) -> Tensor:
        """The blocks of the first rows, which are those of the first requests or padding."""
        query = self.signed_query[:num_rows]

        def make_signs() -> Tensor:
            signs = query.new_ones(num_rows, 2)
            signs[:, 1].fill_(-1)
            return signs

        batch = Batch(*(part[:num_reqs] for part in Batch.of(self.step)))
        # The operator sums w relu(q k) over its heads, and relu(x) - relu(-x) is the model's x. No
        # document says that it lists the best key first, but it merge-sorts them in fp32
        # (lightning_indexer_service_vector_arch22.h), and `vllm-ascend check` tries it.
        signs = self.step.once(("signs", num_rows), make_signs)
        ranking = best_keys(query, signs, self.key_cache, batch, num_blocks * BLOCK_SIZE)
        return choose_blocks(ranking, *batch)


def _calls(num_rows: int) -> Iterator[range]:
    """The rows of each call, which takes only so many requests."""
    for start in range(0, num_rows, MAX_REQUESTS):
        yield range(start, min(start + MAX_REQUESTS, num_rows))


class BlockSparseAttentionImpl(FusedAttention):
    """It has one key-value head, since a request's block table is for all of them."""

    def attend_to_blocks(
        self,
        query: Tensor,
        kv_cache: Tensor,
        index: Index,
        metadata: BlockSparseMetadata,
        output: Tensor,
    ) -> None:
        caches = self.flat_planes(kv_cache)
        if graph := AclGraph.capturing:
            self._capture(graph, query, caches, index, metadata, output)
            return
        num_long, long_rows = metadata.long_requests
        if not num_long:
            self.attend(query, kv_cache, metadata, output)
            return

        row_table = index.row_table(num_long, long_rows, metadata.num_blocks)
        for rows in _calls(long_rows):
            part = slice(rows.start, rows.stop)
            fused_attention(
                query[part],
                *caches,
                output[part],
                block_table=row_table[part],
                **self._options(causal=True, one_row_each=True),
                **metadata.row_arguments(rows),
            )
        real_rows = metadata.real_requests().num_rows
        if long_rows < real_rows:
            part = slice(long_rows, real_rows)
            options = self._options(causal=True, one_row_each=metadata.one_row_each)
            fused_attention(
                query[part], *caches, output[part], **options, **metadata.short_arguments
            )
        if real_rows < len(output):
            output[real_rows:].zero_()

    def _capture(
        self,
        graph: AclGraph,
        query: Tensor,
        caches: tuple[Tensor, Tensor],
        index: Index,
        metadata: BlockSparseMetadata,
        output: Tensor,
    ) -> None:
        builder = metadata.builder

        def latest_arguments(rows: range) -> dict[str, Any]:
            return cast(BlockSparseMetadata, builder.latest).row_arguments(rows)

        num_reqs = len(index.step.common.block_table_tensor)
        row_table = index.row_table(num_reqs, len(query), metadata.num_blocks)
        options = self._options(causal=True, one_row_each=True)
        for rows in _calls(len(query)):
            part = slice(rows.start, rows.stop)
            capture_attention(
                graph,
                inputs=(query[part], *caches),
                options=options | {"block_table": weak_ref(row_table[part])},
                output=output[part],
                arguments=functools.partial(latest_arguments, rows),
            )


class BlockSparseBackend(DenseBackend):
    IMPL = BlockSparseAttentionImpl
    BUILDER = BlockSparseMetadataBuilder
