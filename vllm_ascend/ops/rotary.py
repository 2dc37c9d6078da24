"""Rotary embedding. Each call brings its layer's own table, so a draft never gets the target's."""

import torch_npu
from torch import Tensor
from vllm import ir

from vllm_ascend.kernels.layers.rotary import can_rotate, rotate


def _apply(
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool,
) -> tuple[Tensor, Tensor | None]:
    positions, rotary_dim = positions.flatten(), cos_sin_cache.shape[-1]
    if len(positions) != len(query):
        raise ValueError(f"Rotary embedding got {len(positions)} positions for {len(query)} rows.")
    rows = query.flatten(1), None if key is None else key.flatten(1)
    if can_rotate(head_size, rotary_dim):
        new_query, new_key = rotate(positions, *rows, cos_sin_cache, head_size, is_neox)
    else:
        new_query, new_key = torch_npu.npu_mrope(
            positions,
            rows[0].contiguous(),
            (rows[0][:, :head_size] if rows[1] is None else rows[1]).contiguous(),
            cos_sin_cache,
            head_size,
            mrope_section=[0, 0, 0],
            rotary_mode="half" if is_neox else "interleave",  # The documents say "interleaved".
        )
    if key is None or new_key is None:
        return new_query.view_as(query), None
    return new_query.view_as(query), new_key.view_as(key)


@ir.ops.rotary_embedding.register_impl("ascend")
def rotary_embedding(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool,
) -> tuple[Tensor, Tensor]:
    return _apply(positions, query, key, head_size, cos_sin_cache, is_neox)


@ir.ops.rotary_embedding_query_only.register_impl("ascend")
def rotary_embedding_query_only(
    positions: Tensor, query: Tensor, head_size: int, cos_sin_cache: Tensor, is_neox: bool
) -> Tensor:
    return _apply(positions, query, None, head_size, cos_sin_cache, is_neox)[0]
