"""A token's row in the int8 cache, as `npu_kv_quant_sparse_flash_attention` reads it.

It holds the latent's codes, then the rotary key in the model's dtype, and then an fp32 scale for
each tile of the codes: 656 bytes in all.
"""

import torch
from torch import Tensor

from vllm_ascend.attention.latent.limits import LATENT_SIZE, ROPE_SIZE

TILE_SIZE = 128  # The only one that the operator takes.
SCALE_BYTES = LATENT_SIZE // TILE_SIZE * torch.float32.itemsize


def row_bytes(dtype: torch.dtype) -> int:
    return LATENT_SIZE + ROPE_SIZE * dtype.itemsize + SCALE_BYTES


def split(rows: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """Views of the codes, the rotary keys and the scales."""
    codes, k_pe, scales = rows.split([LATENT_SIZE, ROPE_SIZE * dtype.itemsize, SCALE_BYTES], -1)
    return codes, k_pe.view(dtype), scales.view(torch.float32)
