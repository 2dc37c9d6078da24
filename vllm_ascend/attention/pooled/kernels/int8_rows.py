"""Stores each token's latent as a row of the int8 cache."""

import triton
import triton.language as tl
from torch import Tensor

from vllm_ascend.attention.latent import limits, packed_rows
from vllm_ascend.attention.latent.inputs_kernel import store_quantized
from vllm_ascend.attention.pooled.kernels.lists import Layout
from vllm_ascend.attention.pooled.kernels.places import LATENT_SIZE
from vllm_ascend.kernels.layers.tiling import token_grid

ROPE_SIZE = tl.constexpr(limits.ROPE_SIZE)
TILE_SIZE = tl.constexpr(packed_rows.TILE_SIZE)


@triton.jit(do_not_specialize=["slot_mapping_ptr", "num_tokens"])
def store_int8_rows_kernel(
    token_to_req_ptr,
    slot_mapping_ptr,
    latents_ptr,
    codes_ptr,
    k_pe_ptr,
    scales_ptr,
    num_tokens,
    LATENTS_STRIDE: tl.constexpr,
    CODES_STRIDE: tl.constexpr,
    K_PE_STRIDE: tl.constexpr,
    SCALES_STRIDE: tl.constexpr,
):
    for token in range(tl.program_id(0), num_tokens, tl.num_programs(0)):
        if tl.load(token_to_req_ptr + token) >= 0:  # Padding may have no slot.
            slot = tl.load(slot_mapping_ptr + token).to(tl.int64)
            if slot >= 0:
                row_ptr = latents_ptr + tl.cast(token, tl.int64) * LATENTS_STRIDE
                latent = tl.load(row_ptr + tl.arange(0, LATENT_SIZE)).to(tl.float32)
                store_quantized(
                    codes_ptr + slot * CODES_STRIDE,
                    scales_ptr + slot * SCALES_STRIDE,
                    latent,
                    TILE_SIZE,
                )
                # The query's rotary part is zero, but a state that lay here may read as NaN.
                zeros = tl.zeros((ROPE_SIZE,), tl.float32)
                tl.store(k_pe_ptr + slot * K_PE_STRIDE + tl.arange(0, ROPE_SIZE), zeros)


def store_int8_rows(layout: Layout, slot_mapping: Tensor, latents: Tensor, cache: Tensor) -> None:
    codes, k_pe, scales = packed_rows.split(cache, latents.dtype)
    store_int8_rows_kernel[token_grid(len(latents))](
        token_to_req_ptr=layout.token_to_req,
        slot_mapping_ptr=slot_mapping,
        latents_ptr=latents,
        codes_ptr=codes,
        k_pe_ptr=k_pe,
        scales_ptr=scales,
        num_tokens=len(latents),
        LATENTS_STRIDE=latents.stride(0),
        CODES_STRIDE=codes.stride(-2),
        K_PE_STRIDE=k_pe.stride(-2),
        SCALES_STRIDE=scales.stride(-2),
    )
