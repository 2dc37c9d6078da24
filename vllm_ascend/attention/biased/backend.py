"""What biased attention knows of a step: its tiles, and the lengths of their far keys."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from typing_extensions import override
from vllm.v1.attention.backend import AttentionCGSupport

from vllm_ascend.attention.biased.kernels.near_keys import NearKeys, find_near_keys
from vllm_ascend.attention.biased.tiles import Tiles, cut
from vllm_ascend.attention.dense.base import AscendAttention, DenseBackend
from vllm_ascend.attention.dense.fused import FusedMetadata, FusedMetadataBuilder, Requests
from vllm_ascend.device.chips import BLOCK_SIZE
from vllm_ascend.graph.acl_graph import AclGraph


@dataclass(kw_only=True)
class BiasedMetadata(FusedMetadata):
    """A whole graph has one tile for each request, and an eager step has `tiles`."""

    far_extent: int  # That of the layers which have far keys.
    decode_rows: int
    max_rows: int
    # The `places` of a whole graph's tiles, for as many requests as there can be.
    whole_requests: Tensor

    @functools.cached_property
    def tiles(self) -> list[Tiles]:
        assert self.common is not None
        starts = self.common.query_start_loc_cpu.tolist()
        return list(cut(starts, self.decode_rows, self.max_rows, self.block_table.device))

    def near_keys(self, tiles: Tiles, extent: int) -> NearKeys:
        def find() -> NearKeys:
            assert self.common is not None
            requests, offsets = tiles.places
            return find_near_keys(self.common, requests, offsets, tiles.tile_rows, extent)

        return self.once((tiles, extent), find)

    def captured_near_keys(self, graph: AclGraph, tile_rows: int, extent: int) -> NearKeys:
        def find() -> NearKeys:
            assert self.common is not None
            requests, offsets = self.whole_requests[:, : len(self.block_table)]
            return find_near_keys(self.common, requests, offsets, tile_rows, extent)

        return graph.once((id(self), extent), find)

    def far_arguments(self, tiles: Tiles) -> dict[str, Any] | None:
        """None if the bias reaches all the keys of every tile."""

        def make() -> dict[str, Any] | None:
            far_lens = self._far_lens(self._first_positions()[tiles.requests] + tiles.offsets)
            if not far_lens.any():
                return None
            blocks = self.block_table[:, : far_lens.max() // BLOCK_SIZE]
            block_table = blocks.index_select(0, tiles.places[0])
            return _arguments(far_lens, tiles.tile_rows, block_table)

        return self.once(tiles, make)

    @override
    def arguments(self, num_rows: int) -> dict[str, Any]:
        """The far call's, in a whole graph."""

        def make() -> dict[str, Any]:
            num_reqs = len(self.block_table)
            positions = self._first_positions()
            far_lens = self._far_lens(np.pad(positions, (0, num_reqs - len(positions))))
            return _arguments(far_lens, num_rows // num_reqs, self.block_table)

        return self.once(num_rows, make)

    def _first_positions(self) -> np.ndarray:
        query_ends, kv_lens = self.lengths()
        return np.array(kv_lens) - np.diff(query_ends, prepend=0)

    def _far_lens(self, positions: np.ndarray) -> np.ndarray:
        """The keys before the first block that `near_blocks_kernel` picks."""
        num_blocks = (positions - (self.far_extent - 1)) // BLOCK_SIZE
        # A dummy request may be longer than the model.
        return num_blocks.clip(0, self.block_table.shape[1]) * BLOCK_SIZE


def _arguments(far_lens: np.ndarray, tile_rows: int, block_table: Tensor) -> dict[str, Any]:
    query_ends = list(range(tile_rows, tile_rows * len(far_lens) + 1, tile_rows))
    # No source says what a request without keys yields. Its result is given no weight.
    kv_lens = far_lens.clip(min=1).tolist()
    return Requests(query_ends, kv_lens, block_table).arguments()


class BiasedMetadataBuilder(FusedMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        config = self.vllm_config
        scheduler = config.scheduler_config
        requests = torch.arange(scheduler.max_num_seqs, dtype=torch.int32, device=self.device)
        self._make_metadata = functools.partial(
            BiasedMetadata,
            far_extent=config.model_config.hf_text_config.rel_extent,
            decode_rows=config.uniform_decode_query_len,
            max_rows=scheduler.max_num_batched_tokens,
            whole_requests=torch.stack([requests, torch.zeros_like(requests)]),
        )


class BiasedBackend(DenseBackend):
    IMPL = AscendAttention  # The layer attends by itself.
    BUILDER = BiasedMetadataBuilder


class HistoryBackend(DenseBackend):
    """The convolutions' inputs, in pages like those of keys and values."""

    IMPL = AscendAttention
