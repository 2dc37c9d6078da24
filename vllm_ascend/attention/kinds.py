"""The kinds of attention that the plugin serves. A new one is a folder here, and a row below."""

import importlib

import torch
from vllm.config import ModelConfig

from vllm_ascend.attention.biased.kind import BiasedKind
from vllm_ascend.attention.blocks.kind import BlockSparseKind
from vllm_ascend.attention.deepseek_v4.kind import CompressedKind
from vllm_ascend.attention.dense.kind import DenseKind
from vllm_ascend.attention.kind import AscendLayer, AttentionKind
from vllm_ascend.attention.latent.kind import LatentKind, SparseKind
from vllm_ascend.attention.ngram.kind import NgramKind
from vllm_ascend.attention.pooled.kind import PooledKind
from vllm_ascend.attention.recurrent.kind import GatedDeltaKind

# A kind that arranges the KV cache in its own way comes before those that it may stand beside.
KINDS: tuple[AttentionKind, ...] = (
    GatedDeltaKind(),
    PooledKind(),
    NgramKind(),
    BiasedKind(),
    BlockSparseKind(),
    DenseKind(),
    LatentKind(),
    SparseKind(),
    CompressedKind(),
)


def kinds_of(model: ModelConfig) -> list[AttentionKind]:
    return [kind for kind in KINDS if kind.is_used_by(model)]


def cache_kind_of(model: ModelConfig) -> AttentionKind:
    """The kind that arranges a target's KV cache, and with it a draft's."""
    return kinds_of(model)[0]


def max_draft_tokens(model: ModelConfig) -> int | None:
    limits = [kind.max_draft_tokens for kind in kinds_of(model)]
    return min((limit for limit in limits if limit is not None), default=None)


def needs_own_draft(model: ModelConfig) -> bool:
    return any(kind.needs_own_draft for kind in kinds_of(model))


def register_layers() -> None:
    """Call it before vLLM builds a model."""
    for kind in KINDS:
        if kind.layer_module is not None:
            importlib.import_module(kind.layer_module)


def our_part_of(layer: torch.nn.Module) -> AscendLayer | None:
    """The layer if it is ours, or our implementation if it is one of vLLM's plain layers."""
    from vllm.model_executor.layers.attention import Attention, MLAAttention

    part = layer.impl if type(layer) in (Attention, MLAAttention) else layer
    return part if isinstance(part, AscendLayer) else None
