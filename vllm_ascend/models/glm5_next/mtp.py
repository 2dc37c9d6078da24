"""GLM-5.3-Flash's MTP layer: sparse attention and experts, without hyper-connections."""

import torch
from torch import Tensor
from vllm import ir
from vllm.config import VllmConfig
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.models.utils import WeightsMapper
from vllm.models.glm5next.common import mtp as upstream
from vllm.models.glm5next.common.model import get_sparse_topk_buffer_width

from vllm_ascend.checkpoints import set_defaults
from vllm_ascend.models.glm5_next.attention import GlmSparseAttention
from vllm_ascend.models.glm5_next.target import (
    IMPLIED_SETTINGS,
    AscendGlm5Next,
    no_specialized_decode,
)
from vllm_ascend.models.latent_mtp import RotatedMtp, shares_topk_indices

# The layer asks for its quantisation as a model of text alone would.
TEXT_NAMES = WeightsMapper(orig_to_new_prefix={"model.language_model.": "model."})


def join_normed(
    positions: Tensor,
    inputs_embeds: Tensor,
    hidden_states: Tensor,
    enorm_weight: Tensor,
    hnorm_weight: Tensor,
    eps: float,
) -> Tensor:
    """The layer's input, by the operators that every other MTP layer uses for it."""
    inputs_embeds = torch.where(positions[:, None] == 0, 0, inputs_embeds)
    normed_embeds = ir.ops.rms_norm(inputs_embeds, enorm_weight, eps)
    return torch.cat([normed_embeds, ir.ops.rms_norm(hidden_states, hnorm_weight, eps)], dim=1)


# vLLM's model names these, and has no hook for them.
vars(upstream).update(
    Glm5NextMLAAttention=GlmSparseAttention,
    fused_eh_norm=join_normed,
    specialized_decode_config=no_specialized_decode,
)


class AscendGlm5NextMtp(RotatedMtp, upstream.Glm5NextMTP):
    packed_modules_mapping = AscendGlm5Next.packed_modules_mapping

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        spec = vllm_config.speculative_config
        assert spec is not None
        config = spec.draft_model_config.hf_text_config
        set_defaults(config, IMPLIED_SETTINGS)
        if vllm_config.quant_config is not None:
            vllm_config.quant_config.apply_vllm_mapper(TEXT_NAMES)
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        max_num_tokens = vllm_config.scheduler_config.max_num_batched_tokens
        for layer in self.model.layers.values():
            # vLLM leaves no place for the head that a rotated checkpoint gives this layer.
            layer.shared_head.head = ParallelLMHead(config.vocab_size, config.hidden_size)
            if shares_topk_indices(spec):
                layer.mtp_block.self_attn.mla_attn.topk_indices_buffer = torch.empty(
                    max_num_tokens, get_sparse_topk_buffer_width(config), dtype=torch.int32
                )
