"""MiniMax-M2, whose Q and K norms span all heads, and so all tensor-parallel ranks."""

import functools

import torch_npu
from torch import Tensor
from vllm.config import VllmConfig
from vllm.model_executor.models import minimax_m2
from vllm.model_executor.models.minimax_m2 import MiniMaxM2Attention, MiniMaxM2ForCausalLM
from vllm.model_executor.models.utils import WeightsMapper

from vllm_ascend.checkpoints import set_defaults
from vllm_ascend.models.sharded_logits import ShardedLogits
from vllm_ascend.ops.moe.balance_weights import balanced_moe


class AscendMiniMaxM2(MiniMaxM2ForCausalLM, ShardedLogits):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        # vLLM reads these, and transformers, which always routes so, does not write them.
        config = vllm_config.model_config.hf_config
        set_defaults(
            config,
            {"scoring_func": "sigmoid", "use_routing_bias": True, "rotary_dim": config.head_dim},
        )
        if vllm_config.quant_config is not None:
            # vLLM's experts ask for their quantisation under another name than the checkpoint's.
            mapper = WeightsMapper(orig_to_new_substr={".block_sparse_moe.": ".mlp."})
            vllm_config.quant_config.apply_vllm_mapper(mapper)
        minimax_m2.FusedMoEFactory = balanced_moe  # type: ignore[assignment]
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        for layer in self.modules():
            # Across ranks vLLM has two kernels for the norms, but alone it has 18 operators.
            if isinstance(layer, MiniMaxM2Attention) and layer.q_norm.tp_world == 1:
                forward = functools.partial(_forward_on_one_rank, layer)
                layer.forward = forward  # type: ignore[method-assign]


def _forward_on_one_rank(
    layer: MiniMaxM2Attention, positions: Tensor, hidden_states: Tensor
) -> Tensor:
    qkv, _ = layer.qkv_proj(hidden_states)
    q, k, v = qkv.split([layer.q_size, layer.kv_size, layer.kv_size], dim=-1)
    q = torch_npu.npu_rms_norm(q, layer.q_norm.weight, layer.q_norm.variance_epsilon)[0]
    k = torch_npu.npu_rms_norm(k, layer.k_norm.weight, layer.k_norm.variance_epsilon)[0]
    q, k = layer.rotary_emb(positions, q, k)
    attn_output = layer.attn(q, k, v)
    output, _ = layer.o_proj(attn_output)
    return output
