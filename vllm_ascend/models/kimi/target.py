"""Kimi-Linear and Kimi-K3: KDA beside latent attention. K3 adds attention residuals and SiTU.

Of vLLM's three versions, only the one for XPUs is built from portable layers.
"""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import override
from vllm.config import VllmConfig
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import ColumnParallelLinear, ReplicatedLinear
from vllm.model_executor.layers.quantization import QuantizationConfig
from vllm.model_executor.models.utils import WeightsMapper
from vllm.models.kimi_k3.xpu import linear as upstream
from vllm.models.kimi_k3.xpu.mla import KimiK3MultiHeadLatentAttentionWrapper
from vllm.models.kimi_k3.xpu.model import KimiK3ForConditionalGeneration
from vllm.transformers_utils.configs.kimi_linear import KimiLinearConfig
from vllm.utils.math_utils import cdiv

from vllm_ascend.attention.latent.layer import AscendLatentLayer
from vllm_ascend.attention.recurrent.kda import KdaLayer, KdaShape, load_merged
from vllm_ascend.checkpoints import Weights, set_defaults
from vllm_ascend.kernels.layers.attention_residuals import mix_residuals
from vllm_ascend.models.kimi.states import KimiDecoder
from vllm_ascend.models.kimi.vision import WithMoonVit
from vllm_ascend.ops.moe.balance_weights import balanced_moe

# Moonshot's model and transformers' give the latents' norms this, whatever rms_norm_eps is.
LATENT_NORM_EPS = 1e-6
# vLLM's experts ask for their quantisation under other names than the checkpoint's.
EXPERT_NAMES = WeightsMapper(
    orig_to_new_substr={".w1.": ".gate_proj.", ".w3.": ".up_proj.", ".w2.": ".down_proj."}
)


@KimiK3MultiHeadLatentAttentionWrapper.register_oot
class KimiLatentLayer(AscendLatentLayer, KimiK3MultiHeadLatentAttentionWrapper):
    pass


class KimiKda(KdaLayer):
    def __init__(self, config: KimiLinearConfig, vllm_config: VllmConfig, prefix: str) -> None:
        settings = config.linear_attn_config
        assert settings is not None
        shape = KdaShape(
            num_heads=settings["num_heads"],
            head_dim=settings["head_dim"],
            conv_kernel_size=settings["short_conv_kernel_size"],
            has_full_rank_gate=settings.get("use_full_rank_gate", False),
            decay_lower_bound=settings.get("gate_lower_bound"),
        )
        super().__init__(config, vllm_config, prefix, shape)


class KimiLatentAttention(upstream.KimiMLAAttention):
    """vLLM merges the output's gate with the latents' projections, which alone may be int8."""

    def __init__(
        self,
        config: KimiLinearConfig,
        quant_config: QuantizationConfig | None,
        prefix: str,
        **sizes: Any,
    ) -> None:
        ungated = copy.copy(config)
        ungated.mla_use_output_gate = False
        super().__init__(config=ungated, quant_config=quant_config, prefix=prefix, **sizes)
        self.kv_a_layernorm.variance_epsilon = LATENT_NORM_EPS
        if self.q_lora_rank is not None:
            self.q_a_layernorm.variance_epsilon = LATENT_NORM_EPS
        if config.mla_use_output_gate:
            # A parameter is loaded by the first of its names, so the wrapper must come last.
            wrapper = self.mla_attn
            del self.mla_attn
            self.g_proj = wrapper.g_proj = ColumnParallelLinear(
                self.hidden_size,
                self.num_heads * self.v_head_dim,
                bias=False,
                quant_config=quant_config,
                prefix=f"{prefix}.g_proj",
            )
            self.mla_attn = wrapper


class KimiExperts(upstream.KimiMoE):
    """vLLM keeps the projections around the experts as floats, and ModelSlim may not."""

    def __init__(
        self, config: KimiLinearConfig, quant_config: QuantizationConfig | None, prefix: str
    ) -> None:
        upstream.FusedMoEFactory = balanced_moe  # type: ignore[assignment]
        super().__init__(config, quant_config, prefix)
        if quant_config is None or self.routed_output_transform is None:
            return
        for name in ("routed_expert_down_proj", "routed_expert_up_proj"):
            built = getattr(self, name)
            quantised = ReplicatedLinear(
                built.input_size,
                built.output_size,
                bias=False,
                quant_config=quant_config,
                prefix=built.prefix,
            )
            setattr(self, name, quantised)
        assert self.routed_expert_up_proj is not None
        self.experts.routed_input_transform = self.routed_expert_down_proj
        self.routed_output_transform.up_proj = self.routed_expert_up_proj


def apply_attention_residuals(
    prefix_sum: Tensor,
    block_residual: Tensor,
    proj: nn.Module,
    norm: RMSNorm,
    num_valid_blocks: int,
    *,
    delta: Tensor | None = None,
    output_norm: RMSNorm | None = None,
    block_write_idx: int = -1,
    quant_key: object = None,
) -> Tensor:
    """vLLM's kernel overflows the Unified Buffer at K3's width."""
    mixture = mix_residuals(
        prefix_sum,
        delta,
        block_residual,
        num_blocks=num_valid_blocks,
        norm_weight=norm.weight,
        query=proj.weight,
        eps=norm.variance_epsilon,
        write_index=block_write_idx,
    )
    return mixture if output_norm is None else output_norm(mixture)


# vLLM's decoder layer names these, and has no hook for them.
vars(upstream).update(
    KimiK3DeltaAttention=KimiKda,
    KimiLinearGatedDeltaNetAttention=KimiKda,
    KimiMLAAttention=KimiLatentAttention,
    KimiMoE=KimiExperts,
    KimiLinearModel=KimiDecoder,
    _apply_attn_res=apply_attention_residuals,
)


class AscendKimiLinear(upstream.KimiLinearForCausalLM):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        # vLLM would pad a rank's share of an expert to 256 columns, for its own kernels.
        config = vllm_config.model_config.hf_text_config
        set_defaults(config, {"min_moe_intermediate_per_partition": 0})
        if (quant_config := vllm_config.quant_config) is not None:
            merged = {"fused_qkv_a_proj": ["q_a_proj", "kv_a_proj_with_mqa"]}
            quant_config.packed_modules_mapping = quant_config.packed_modules_mapping | merged
            quant_config.apply_vllm_mapper(EXPERT_NAMES)
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        if config.attn_res_block_size is not None:
            # vLLM would allocate these at the first step. Here `plan` counts them too.
            rows = torch.empty(config.hidden_size).expand(self.model.max_num_batched_tokens, -1)
            num_blocks = cdiv(self.model.end_layer, config.attn_res_block_size)
            self.block_sums = self.model._new_block_residual(rows, num_blocks)

    def compute_logits_local(self, hidden_states: Tensor) -> Tensor:
        """vLLM's batch_shard.py looks for this method. The model leaves its last norm to it."""
        return self.logits_processor(self.lm_head, self.model.norm(hidden_states), skip_gather=True)

    @override
    def load_weights(self, weights: Weights) -> set[str]:
        # transformers saves the dense layers' MLPs under the experts' name too.
        dense_layers = range(self.config.first_k_dense_replace)
        names = {f"layers.{i}.block_sparse_moe.": f"layers.{i}.mlp." for i in dense_layers}
        weights = WeightsMapper(orig_to_new_substr=names).apply(weights)
        loaded: set[str] = set()
        return super().load_weights(load_merged(self, weights, loaded)) | loaded


class AscendKimiK3(WithMoonVit, KimiK3ForConditionalGeneration):
    """It finds its language model, which is ours, in vLLM's registry."""

    def compute_logits_local(self, hidden_states: Tensor) -> Tensor:
        return self.language_model.compute_logits_local(hidden_states)
