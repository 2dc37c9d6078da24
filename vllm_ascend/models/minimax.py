"""MiniMax-M2, whose Q and K norms span all heads, and so all tensor-parallel ranks."""

import functools
from typing import Any

import torch_npu
from torch import Tensor
from vllm.config import VllmConfig
from vllm.model_executor.models.minimax_m2 import MiniMaxM2Attention, MiniMaxM2ForCausalLM
from vllm.model_executor.models.utils import WeightsMapper

from vllm_ascend.models.sharded_logits import ShardedLogits


class AscendMiniMaxM2(MiniMaxM2ForCausalLM, ShardedLogits):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        # vLLM reads these, and transformers, which always routes so, does not write them.
        config = vllm_config.model_config.hf_config
        usual = {"scoring_func": "sigmoid", "use_routing_bias": True, "rotary_dim": config.head_dim}
        config.update({key: getattr(config, key, value) for key, value in usual.items()})
        if vllm_config.quant_config is not None:  # The experts ask it under this other name.
            renamed = WeightsMapper(orig_to_new_substr={".block_sparse_moe.": ".mlp."})
            vllm_config.quant_config.apply_vllm_mapper(renamed)
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        for layer in self.modules():
            # Across ranks vLLM has two kernels for the norms, but alone it has 18 operators.
            if isinstance(layer, MiniMaxM2Attention) and layer.q_norm.tp_world == 1:
                layer.forward = functools.partial(_attend_alone, layer)


def _attend_alone(layer: Any, positions: Tensor, hidden_states: Tensor) -> Tensor:
    q, k, v = layer.qkv_proj(hidden_states)[0].split([layer.q_size, *[layer.kv_size] * 2], dim=-1)
    q, k = (
        torch_npu.npu_rms_norm(rows, norm.weight, norm.variance_epsilon)[0]
        for rows, norm in ((q, layer.q_norm), (k, layer.k_norm))
    )
    return layer.o_proj(layer.attn(*layer.rotary_emb(positions, q, k), v))[0]
