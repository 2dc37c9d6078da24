"""Rotary embedding. Each call brings its layer's own cache, so a draft never gets the target's."""

from typing import Any

import torch
from torch import Tensor
from typing_extensions import override
from vllm import ir
from vllm.model_executor.layers.rotary_embedding import mrope

from vllm_ascend.kernels.layers.rotary import rotate


def _rotate(
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    cos_sin_cache: Tensor,
    head_size: int,
    is_neox: bool,
    axes: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """As `rotate`, but vLLM's layers may keep each row's heads in a dimension of their own."""
    flat_key = None if key is None else key.flatten(1)
    new_query, new_key = rotate(
        positions, query.flatten(1), flat_key, cos_sin_cache, head_size, is_neox, axes
    )
    return new_query.view_as(query), None if new_key is None else new_key.view_as(key)


@ir.ops.rotary_embedding.register_impl("ascend")
def rotary_embedding(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool,
) -> tuple[Tensor, Tensor]:
    return _rotate(positions.flatten(), query, key, cos_sin_cache, head_size, is_neox)


@ir.ops.rotary_embedding_query_only.register_impl("ascend")
def rotary_embedding_query_only(
    positions: Tensor, query: Tensor, head_size: int, cos_sin_cache: Tensor, is_neox: bool
) -> Tensor:
    return _rotate(positions.flatten(), query, None, cos_sin_cache, head_size, is_neox)[0]


@mrope.MRotaryEmbedding.register_oot
class AscendMRotaryEmbedding(mrope.MRotaryEmbedding):
    """Each frequency turns by one of a token's positions: its time, row or column."""

    axes: Tensor

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        sections = self.mrope_section or [self.rotary_dim // 2]
        axis_ids = torch.arange(len(sections), dtype=torch.float32)[:, None]
        if self.mrope_interleaved:
            axes = mrope.apply_interleaved_rope(axis_ids.expand(-1, sum(sections)), sections)
        else:
            axis_sizes = zip(axis_ids, sections, strict=True)
            axes = torch.cat([axis_id.expand(size) for axis_id, size in axis_sizes])
        self.register_buffer("axes", axes, persistent=False)

    @override
    def forward_oot(
        self, positions: Tensor, query: Tensor, key: Tensor | None = None, offsets: None = None
    ) -> tuple[Tensor, Tensor | None]:
        cos_sin_cache = self._match_cos_sin_cache_dtype(query)
        return _rotate(
            positions, query, key, cos_sin_cache, self.head_size, self.is_neox_style, self.axes
        )
