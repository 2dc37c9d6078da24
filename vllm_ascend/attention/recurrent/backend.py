"""What the gated delta layers of one cache group need to know of a step."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor
from typing_extensions import override
from vllm.v1.attention.backend import AttentionCGSupport, CommonAttentionMetadata
from vllm.v1.attention.backends.gdn_attn import GDNAttentionBackend, GDNAttentionMetadataBuilder

from vllm_ascend.attention.recurrent.kernels import steps as state_steps

LONG = 64  # Rows. The chunk operator works in chunks of as many, and rounds the state to bf16.


@dataclass(frozen=True)
class RecurrentMetadata:
    steps: Tensor  # See kernels/recurrent/steps.py.
    table: Tensor
    longest: int
    # The long prefills, which vLLM sorts last. A graph has none: our kernel takes any length.
    long_requests: slice | None = None
    long_rows: slice | None = None

    @cached_property
    def prefills(self) -> tuple[Tensor, Tensor, Tensor]:
        """The long prefills' lengths, their pages, and whether each resumes from its page."""
        steps, table = self.steps[self.long_requests], self.table[self.long_requests]
        _, rows, _, resume, column, *_ = steps.T.contiguous()
        return rows, table.gather(1, column[:, None].long()).flatten(), resume >= 0


class RecurrentBuilder(GDNAttentionMetadataBuilder):
    """vLLM passes accepted counts only to subclasses of its builder. Nothing else is inherited."""

    _cudagraph_support = AttentionCGSupport.ALWAYS

    def __init__(self, kv_cache_spec: Any, layer_names: Any, vllm_config: Any, device: Any) -> None:
        super(GDNAttentionMetadataBuilder, self).__init__(
            kv_cache_spec, layer_names, vllm_config, device
        )
        self.supports_update_block_table = True  # So the first group's steps serve them all.
        # Set by the runner for a real step. vLLM's own flag takes a padded one-token prompt for a
        # prefill, whose state would then keep the placeholders.
        self.logit_starts: Tensor | None = None
        self._slots = 1 + vllm_config.num_spec_tokens_for_verification
        self._steps = state_steps.new_steps(vllm_config.scheduler_config.max_num_seqs, device)
        self._ones = self._steps.new_ones(len(self._steps))

    @classmethod
    @override
    def get_varlen_cudagraph_max_query_len(cls, vllm_config: Any, kv_cache_spec: Any) -> None:
        return None

    @override
    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        num_accepted_tokens: Tensor | None = None,
        num_decode_draft_tokens_cpu: Tensor | None = None,
        fast_build: bool = False,
    ) -> RecurrentMetadata:
        metadata = self._build(common_attn_metadata, num_accepted_tokens)
        if metadata.longest <= (short := max(LONG, self._slots)):
            return metadata
        starts = common_attn_metadata.query_start_loc_cpu.numpy()
        (long,) = np.nonzero(np.diff(starts) > short)
        if len(long) == 0 or starts[long[-1] + 1] < starts[-1] or np.ptp(long) >= len(long):
            return metadata  # Only a dummy batch is in another order.
        first, end = int(long[0]), int(long[-1]) + 1
        rows = slice(int(starts[first]), int(starts[end]))
        return replace(metadata, long_requests=slice(first, end), long_rows=rows)

    @override
    def build_for_cudagraph_capture(
        self, common_attn_metadata: CommonAttentionMetadata
    ) -> RecurrentMetadata:
        return self._build(common_attn_metadata, None)

    @override
    def update_block_table(
        self, metadata: RecurrentMetadata, blk_table: Tensor, slot_mapping: Tensor
    ) -> RecurrentMetadata:
        return replace(metadata, table=blk_table)

    def _build(self, common: CommonAttentionMetadata, accepted: Tensor | None) -> RecurrentMetadata:
        steps, table = self._steps[: common.num_reqs], common.block_table_tensor
        state_steps.fill_steps(
            *(steps, common.query_start_loc, common.seq_lens),
            common.query_start_loc if self.logit_starts is None else self.logit_starts,
            self._ones if accepted is None else accepted,
            *(self._slots, self.kv_cache_spec.block_size, table.shape[1]),
        )
        return RecurrentMetadata(steps, table, common.max_query_len)


class RecurrentBackend(GDNAttentionBackend):
    @staticmethod
    @override
    def get_builder_cls() -> type[RecurrentBuilder]:
        return RecurrentBuilder
