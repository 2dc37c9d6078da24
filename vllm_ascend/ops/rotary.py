"""Rotary embedding. Each call brings its layer's own table, so a draft never gets the target's."""

from typing import Any

import torch
import torch_npu
from torch import Tensor
from typing_extensions import override
from vllm import ir
from vllm.model_executor.layers.rotary_embedding import mrope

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
    return _shaped_like(query, key, new_query, new_key)


def _shaped_like(
    query: Tensor, key: Tensor | None, new_query: Tensor, new_key: Tensor | None
) -> tuple[Tensor, Tensor | None]:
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


@mrope.MRotaryEmbedding.register_oot
class AscendMRotaryEmbedding(mrope.MRotaryEmbedding):
    """Each frequency turns by one of a token's positions: its time, row or column."""

    axes: Tensor

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        sections = self.mrope_section or [self.rotary_dim // 2]
        numbers = torch.arange(len(sections), dtype=torch.float32)[:, None]
        if self.mrope_interleaved:
            axes = mrope.apply_interleaved_rope(numbers.expand(-1, sum(sections)), sections)
        else:
            axes = torch.cat([each.expand(n) for each, n in zip(numbers, sections, strict=True)])
        self.register_buffer("axes", axes, persistent=False)

    @override
    def forward_oot(
        self, positions: Tensor, query: Tensor, key: Tensor | None = None, offsets: None = None
    ) -> tuple[Tensor, Tensor | None]:
        table = self._match_cos_sin_cache_dtype(query)
        rows = query.flatten(1), None if key is None else key.flatten(1)
        turned = rotate(positions, *rows, table, self.head_size, self.is_neox_style, self.axes)
        return _shaped_like(query, key, *turned)
