"""The sizes of pages.py, as kernels can read them, and where a token's parts lie."""

import triton
import triton.language as tl

from vllm_ascend.attention.latent import limits
from vllm_ascend.attention.pooled import pages
from vllm_ascend.device import chips

BLOCK_SIZE = tl.constexpr(chips.BLOCK_SIZE)
GROUP_SIZE = tl.constexpr(pages.GROUP_SIZE)
GROUPS = tl.constexpr(pages.GROUPS)
INDEX_ROWS = tl.constexpr(pages.INDEX_ROWS)
INDEX_SIZE = tl.constexpr(limits.INDEX_SIZE)
LATENT_SIZE = tl.constexpr(limits.LATENT_SIZE)
RING_SIZE = tl.constexpr(pages.RING_SIZE)
STATE_SIZE = tl.constexpr(pages.STATE_SIZE)


@triton.jit
def latent_row(token, KV_HEADS: tl.constexpr):
    """The row of a token's first latent: in the cache for a slot, in its request for a position."""
    return token * KV_HEADS + token // BLOCK_SIZE * INDEX_ROWS


@triton.jit
def pooled_keys_of(cache_ptr, slot, KV_HEADS: tl.constexpr):
    """Those of the page that has this slot."""
    first_row = latent_row(slot // BLOCK_SIZE * BLOCK_SIZE, KV_HEADS)
    return cache_ptr + (first_row + BLOCK_SIZE * KV_HEADS) * LATENT_SIZE


@triton.jit
def ring_state_of(cache_ptr, slot, KV_HEADS: tl.constexpr):
    ring_ptr = pooled_keys_of(cache_ptr, slot, KV_HEADS) + GROUPS * INDEX_SIZE
    return ring_ptr + slot % RING_SIZE * STATE_SIZE
