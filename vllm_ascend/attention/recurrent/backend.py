"""What the gated delta layers of one cache group need to know of a step."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from typing_extensions import override
from vllm.config import VllmConfig
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadata, CommonAttentionMetadata
from vllm.v1.attention.backends.gdn_attn import GDNAttentionBackend, GDNAttentionMetadataBuilder
from vllm.v1.kv_cache_interface import KVCacheSpec, MambaSpec

from vllm_ascend.attention.backend import NeedsLogitStarts
from vllm_ascend.attention.recurrent.kernels import steps as state_steps
from vllm_ascend.attention.recurrent.kernels.chunks import Chunks

LONG = 64  # Rows. Longer requests go in chunks of as many, which round the state to bf16.


@dataclass(frozen=True)
class RecurrentMetadata(AttentionMetadata):
    steps: Tensor  # See kernels/steps.py.
    block_table: Tensor
    max_query_len: int
    # The long prefills, which vLLM sorts last. A graph has none: our kernel takes any length.
    long_requests: slice | None = None
    long_starts: tuple[int, ...] = ()  # The first row of each, and then the last one's end.

    @cached_property
    def chunks(self) -> Chunks:
        return Chunks.of(self.long_starts, self.steps.device)

    @cached_property
    def prefills(self) -> tuple[Tensor, Tensor, Tensor]:
        """The long prefills' lengths, their pages, and whether each resumes from its page."""
        steps = self.steps[self.long_requests]
        block_table = self.block_table[self.long_requests]
        _, rows, _, resume, column, *_ = steps.T.contiguous()
        pages = block_table.gather(1, column[:, None].long()).flatten()
        return rows, pages, resume >= 0


class RecurrentBuilder(NeedsLogitStarts, GDNAttentionMetadataBuilder):
    """vLLM passes accepted counts only to subclasses of its builder.

    Nothing else is inherited, so the methods here return our metadata in place of vLLM's.
    It reads logit starts because vLLM's own flag takes a padded one-token prompt for a prefill,
    whose state would then keep the placeholders.
    """

    _cudagraph_support = AttentionCGSupport.ALWAYS

    def __init__(
        self,
        kv_cache_spec: MambaSpec,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        super(GDNAttentionMetadataBuilder, self).__init__(
            kv_cache_spec, layer_names, vllm_config, device
        )
        self.supports_update_block_table = True  # So the first group's steps serve them all.
        self._slots = 1 + vllm_config.num_spec_tokens_for_verification
        self._steps = state_steps.new_steps(vllm_config.scheduler_config.max_num_seqs, device)
        self._ones = self._steps.new_ones(len(self._steps))

    @classmethod
    @override
    def get_varlen_cudagraph_max_query_len(
        cls, vllm_config: VllmConfig, kv_cache_spec: KVCacheSpec
    ) -> None:
        return None

    @override
    def build(  # type: ignore[override]
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        num_accepted_tokens: Tensor | None = None,
        num_decode_draft_tokens_cpu: Tensor | None = None,
        fast_build: bool = False,
    ) -> RecurrentMetadata:
        metadata = self._build(common_attn_metadata, num_accepted_tokens)
        max_short_rows = max(LONG, self._slots)
        if metadata.max_query_len <= max_short_rows:
            return metadata
        starts = common_attn_metadata.query_start_loc_cpu.numpy()
        (long,) = np.nonzero(np.diff(starts) > max_short_rows)
        if len(long) == 0:
            return metadata
        first, end = int(long[0]), int(long[-1]) + 1
        if starts[end] < starts[-1] or end - first > len(long):
            return metadata  # Only a dummy batch is in another order.
        long_starts = tuple(starts[first : end + 1].tolist())
        return replace(metadata, long_requests=slice(first, end), long_starts=long_starts)

    @override
    def build_for_cudagraph_capture(  # type: ignore[override]
        self, common_attn_metadata: CommonAttentionMetadata
    ) -> RecurrentMetadata:
        return self._build(common_attn_metadata, None)

    @override
    def update_block_table(  # type: ignore[override]
        self, metadata: RecurrentMetadata, blk_table: Tensor, slot_mapping: Tensor
    ) -> RecurrentMetadata:
        return replace(metadata, block_table=blk_table)

    def _build(self, common: CommonAttentionMetadata, accepted: Tensor | None) -> RecurrentMetadata:
        steps = self._steps[: common.num_reqs]
        block_table = common.block_table_tensor
        cu_num_logits = common.query_start_loc if self.logit_starts is None else self.logit_starts
        state_steps.fill_steps(
            steps,
            query_start_loc=common.query_start_loc,
            seq_lens=common.seq_lens,
            cu_num_logits=cu_num_logits,
            num_accepted_tokens=self._ones if accepted is None else accepted,
            num_state_slots=self._slots,
            block_size=self.kv_cache_spec.block_size,
            max_num_blocks=block_table.shape[1],
        )
        return RecurrentMetadata(steps, block_table, common.max_query_len)


class RecurrentBackend(GDNAttentionBackend):
    @staticmethod
    @override
    def get_builder_cls() -> type[RecurrentBuilder]:
        return RecurrentBuilder
