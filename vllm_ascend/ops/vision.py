"""A vision tower's attention and positions. The rest of it is PyTorch's operators."""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
import torch_npu
from torch import Tensor
from typing_extensions import override
from vllm.model_executor.layers.attention.mm_encoder_attention import MMEncoderAttention
from vllm.model_executor.layers.rotary_embedding.common import ApplyRotaryEmb
from vllm.utils.math_utils import round_up
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from vllm_ascend.device.chips import MAX_REQUESTS
from vllm_ascend.kernels.layers.rotary import rotate

# Without pages, fused attention is documented for heads of 128 and 192. The official plugin also
# gives it heads of 64, and pads those between.
HEAD_MULTIPLE = 64
# One call takes this many patches times heads. That fills every core, and keeps the
# padded copies to 64 MiB.
CALL_SIZE = 65_536


def heads_per_call(patches: int) -> int:
    return max(CALL_SIZE // patches, 1)


def padded_values(num_patches: int, num_heads: int, head_size: int) -> int:
    """What one call holds for each patch: its own query, key, value and output."""
    return 4 * min(num_heads, heads_per_call(num_patches)) * round_up(head_size, HEAD_MULTIPLE)


def attend_within_frames(
    query: Tensor, key: Tensor, value: Tensor, bounds: list[int], scale: float
) -> Tensor:
    """Each is (patches, heads, head size). A patch sees the others between the same two bounds."""
    num_patches, num_heads, head_size = query.shape
    output = query.new_empty(query.shape)
    group_size = heads_per_call(num_patches)
    for first_frame in range(0, len(bounds) - 1, MAX_REQUESTS):
        start, *ends = bounds[first_frame : first_frame + MAX_REQUESTS + 1]
        seq_ends = [end - start for end in ends]
        for first_head in range(0, num_heads, group_size):
            part = slice(start, ends[-1]), slice(first_head, first_head + group_size)
            heads_in_part = min(group_size, num_heads - first_head)
            output[part] = torch_npu.npu_fused_infer_attention_score(
                _padded(query[part]),
                _padded(key[part]),
                _padded(value[part]),
                actual_seq_lengths=seq_ends,
                actual_seq_lengths_kv=seq_ends,
                num_heads=heads_in_part,
                # Its default, 0, is documented to mean the same, but CANN's tiling divides by it.
                num_key_value_heads=heads_in_part,
                scale=scale,
                input_layout="TND",
            )[0][..., :head_size]
    return output


def _padded(heads: Tensor) -> Tensor:
    """Zeros change no score, and add columns of zeros to the output."""
    missing = -heads.shape[-1] % HEAD_MULTIPLE
    return F.pad(heads, (0, missing)) if missing else heads.contiguous()


def rotate_patches(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """`x` is (batch, patches, heads, head size), and the angles (patches, half a head)."""
    cos = torch.cat([cos, cos], dim=-1)[None, :, None]
    sin = torch.cat([sin, sin], dim=-1)[None, :, None]
    return torch_npu.npu_rotary_mul(x, cos, sin)


class GridAngles(NamedTuple):
    """A tower's rotary embedding: each of a head's pairs turns by one axis of its patch's place.

    A grid is a picture's frames, rows and columns. The host does the arithmetic.
    """

    positions: Tensor  # (axes, patches)
    cos_sin_cache: Tensor
    axes: Tensor
    head_size: int
    is_neox: bool

    @classmethod
    def of(
        cls, grids: list[list[int]], head_size: int, base: float, device: torch.device
    ) -> "GridAngles":
        """MoonViT's: neighbouring pairs follow the column and the row in turn."""
        places = [np.indices(grid).reshape(3, -1) for grid in grids]
        _, rows, columns = np.concatenate(places, axis=1)
        frequencies = base ** -(np.arange(0, head_size, 4) / head_size)
        axes = np.tile([0, 1], len(frequencies))
        tables = _angle_tables(np.stack([columns, rows]), frequencies.repeat(2), axes, device)
        return cls(*tables, head_size, is_neox=False)

    @classmethod
    def of_merged(
        cls,
        grids: list[list[int]],
        merge_size: int,
        head_size: int,
        base: float,
        device: torch.device,
    ) -> "GridAngles":
        """MiniMax-M3's: each axis has a third of the pairs. A token's patches come together."""
        places = []
        for grid in grids:
            by_token = np.indices(grid).reshape(
                3, -1, merge_size, grid[2] // merge_size, merge_size
            )
            places.append(by_token.swapaxes(2, 3).reshape(3, -1))
        num_pairs = head_size // 6
        frequencies = base ** -(np.arange(num_pairs) / num_pairs)
        axes = np.arange(3).repeat(num_pairs)
        positions = np.concatenate(places, axis=1)
        tables = _angle_tables(positions, np.tile(frequencies, 3), axes, device)
        return cls(*tables, head_size, is_neox=True)

    def rotate(self, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
        """Each is (patches, heads * head size)."""
        query, turned_key = rotate(
            self.positions, query, key, self.cos_sin_cache, self.head_size, self.is_neox, self.axes
        )
        assert turned_key is not None
        return query, turned_key


def rotate_and_attend(qkv: Tensor, angles: GridAngles, cu_seqlens: Tensor, scale: float) -> Tensor:
    """From a fused projection's output to (patches, heads * head size)."""
    query, key, value = qkv.chunk(3, dim=-1)
    query, key = angles.rotate(query, key)
    query, key, value = (each.view(len(qkv), -1, angles.head_size) for each in (query, key, value))
    return attend_within_frames(query, key, value, cu_seqlens.tolist(), scale).flatten(1)


def _angle_tables(
    positions: np.ndarray, frequencies: np.ndarray, axes: np.ndarray, device: torch.device
) -> tuple[Tensor, Tensor, Tensor]:
    angles = np.outer(np.arange(positions.max() + 1), frequencies)
    cos_sin_cache = np.concatenate([np.cos(angles), np.sin(angles)], axis=1)
    return (
        async_tensor_h2d(positions, device, torch.int64),
        async_tensor_h2d(cos_sin_cache.astype(np.float32), device),
        async_tensor_h2d(axes.astype(np.float32), device),
    )


def resample_grid(table: Tensor, interpolation_mode: str, shape: tuple[int, int]) -> Tensor:
    """`F.interpolate` of a (rows, columns, width) table, as (patches, width).

    Each axis is one product, since CANN does not say which shapes its resampling keeps on the
    AI cores.
    """
    by_row, by_column = (
        async_tensor_h2d(_resampling_matrix(old, new, interpolation_mode), table.device)
        for old, new in zip(table.shape[:2], shape, strict=True)
    )
    rows = (by_row @ table.float().flatten(1)).unflatten(1, table.shape[1:])
    return torch.bmm(by_column.expand(len(rows), -1, -1), rows).flatten(0, 1).to(table.dtype)


def _resampling_matrix(old_size: int, new_size: int, mode: str) -> np.ndarray:
    identity = torch.eye(old_size, dtype=torch.float32, device="cpu")
    return F.interpolate(identity[None, None], size=(new_size, old_size), mode=mode)[0, 0].numpy()


@MMEncoderAttention.register_oot
class AscendEncoderAttention(MMEncoderAttention):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.attn_backend = AttentionBackendEnum.CUSTOM  # Otherwise the log would say SDPA.

    @classmethod
    @override
    def maybe_recompute_cu_seqlens(
        cls, attn_backend: AttentionBackendEnum, cu_seqlens: np.ndarray, *args: Any, **kwargs: Any
    ) -> Tensor:
        """Fused attention takes them from the host, so they stay there."""
        return torch.from_numpy(cu_seqlens)

    @override
    def forward_oot(
        self, query: Tensor, key: Tensor, value: Tensor, cu_seqlens: Tensor, **unused: Any
    ) -> Tensor:
        """Qwen's towers lay all frames end to end, in a batch of one."""
        query, key, value = query.squeeze(0), key.squeeze(0), value.squeeze(0)
        return attend_within_frames(query, key, value, cu_seqlens.tolist(), self.scale)[None]


@ApplyRotaryEmb.register_oot
class AscendApplyRotaryEmb(ApplyRotaryEmb):
    @override
    def forward_oot(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        if x.dim() == 4 and cos.dim() == 2 and self.is_neox_style and not self.enable_fp32_compute:
            return rotate_patches(x, cos, sin)
        return self.forward_native(x, cos, sin)
