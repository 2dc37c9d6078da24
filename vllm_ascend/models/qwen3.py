"""Qwen3's QKV split, Q and K norms and rotary embedding in one kernel.

It serves Qwen3's drafts too, Qwen3-VL, GLM-4.5, and the gated attention of Qwen3-Next and Qwen3.5.
"""

import functools

import torch
from torch import Tensor
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
from vllm.model_executor.models.glm4_moe import Glm4MoeAttention
from vllm.model_executor.models.qwen3 import Qwen3Attention
from vllm.model_executor.models.qwen3_dflash import DFlashQwen3Attention
from vllm.model_executor.models.qwen3_moe import Qwen3MoeAttention
from vllm.model_executor.models.qwen3_next import Qwen3NextAttention

from vllm_ascend.kernels.layers.norm_rotary import split_norm_rotate
from vllm_ascend.kernels.layers.rotary import can_rotate
from vllm_ascend.ops.rotary import AscendMRotaryEmbedding

FUSABLE_LAYERS = (
    Qwen3Attention,
    Qwen3MoeAttention,
    DFlashQwen3Attention,
    Qwen3NextAttention,
    Glm4MoeAttention,
)
FUSABLE_ROTATIONS = (RotaryEmbedding.forward_native, AscendMRotaryEmbedding.forward_native)


def is_fusable(layer: torch.nn.Module) -> bool:
    if type(layer) not in FUSABLE_LAYERS:
        return False
    rope = layer.rotary_emb
    return (
        hasattr(layer, "q_norm")
        and getattr(layer, "v_scale", None) is None
        and type(rope).forward_native in FUSABLE_ROTATIONS
        and rope.is_neox_style
        and can_rotate(rope.head_size, rope.rotary_dim)
    )


def _forward(layer: torch.nn.Module, positions: Tensor, hidden_states: Tensor) -> Tensor:
    qkv, _ = layer.qkv_proj(hidden_states)
    q, k, v, *gate = split_norm_rotate(
        positions,
        qkv,
        layer.q_norm.weight,
        layer.k_norm.weight,
        layer.q_norm.variance_epsilon,
        layer.rotary_emb._match_cos_sin_cache_dtype(qkv),
        layer.num_heads,
        layer.num_kv_heads,
        axes=getattr(layer.rotary_emb, "axes", None),
        zero_centred=type(layer) is Qwen3NextAttention,
        gated=getattr(layer, "attn_output_gate", False),
    )
    attn_output = layer.attn(q, k, v)
    if gate:
        attn_output.mul_(gate[0])
    output, _ = layer.o_proj(attn_output)
    return output


def fuse_attention_inputs(model: torch.nn.Module) -> None:
    """On CUDA a torch.compile pass does this. vLLM has no registry for these layers."""
    for layer in filter(is_fusable, model.modules()):
        layer.forward = functools.partial(_forward, layer)
