"""What vLLM is told of these pages, and what their layers know of a step."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor
from typing_extensions import override
from vllm.config import get_current_vllm_config
from vllm.utils.math_utils import cdiv
from vllm.utils.torch_utils import get_dtype_size
from vllm.v1.attention.backend import AttentionImplBase, CommonAttentionMetadata
from vllm.v1.kv_cache_interface import AttentionSpec

from vllm_ascend.attention.backend import AscendBackend, Step, StepBuilder
from vllm_ascend.attention.latent import packed_rows
from vllm_ascend.attention.latent.limits import LATENT_SIZE
from vllm_ascend.attention.pooled.pages import GROUP_SIZE, page_rows
from vllm_ascend.device.chips import BLOCK_SIZE


@dataclass(eq=False, kw_only=True)
class PooledStep(Step):
    # Room for the indexer's block table. It grows with --max-model-len, so no step allocates it.
    phase_block_table: Tensor


class PooledBuilder(StepBuilder):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        config = self.vllm_config
        self._phase_block_table = torch.zeros(
            config.scheduler_config.max_num_seqs * GROUP_SIZE,
            cdiv(config.model_config.max_model_len, BLOCK_SIZE),
            dtype=torch.int32,
            device=self.device,
        )

    @override
    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> PooledStep:
        return PooledStep(common_attn_metadata, phase_block_table=self._phase_block_table)


class PooledBackend(AscendBackend):
    IMPL: ClassVar[type] = AttentionImplBase  # The layer attends by itself.
    BUILDER = PooledBuilder

    @classmethod
    @override
    def customize_spec(cls, spec: AttentionSpec) -> AttentionSpec:
        """To vLLM a page is one piece, of which each token has an equal share."""
        if spec.dtype == torch.int8:
            # Only as vLLM sizes a hybrid's blocks does it ask about a spec that is not the layer's.
            row_bytes = spec.state_content_bytes or packed_rows.row_bytes(
                get_current_vllm_config().model_config.dtype
            )
            return replace(spec, state_content_bytes=row_bytes)
        token_values = page_rows(spec.num_kv_heads) * LATENT_SIZE // BLOCK_SIZE
        token_bytes = token_values * get_dtype_size(spec.dtype)
        return replace(spec, num_head_slots=1, state_content_bytes=token_bytes)
