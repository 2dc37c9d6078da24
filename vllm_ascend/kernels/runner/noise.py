"""The device functions behind vLLM's random draws, in forms that Ascend computes exactly.

Each returns the same bits as the vLLM function that it replaces, so a seed means the same here.
"""

import triton
import triton.language as tl
from vllm.v1.worker.gpu.sample.gumbel import _TL_RAND_MIN, murmur3_hash32


@triton.jit
def shift_right(value, BITS: tl.constexpr):
    """Unsigned `>>`. Huawei's compiler shifts every vector as signed, so mask the sign away."""
    shifted = value.to(tl.int32, bitcast=True) >> BITS
    return (shifted & ((1 << (32 - BITS)) - 1)).to(tl.uint32, bitcast=True)


@triton.jit
def rotate_left(value, shift: tl.constexpr):
    return (value << shift) | shift_right(value, 32 - shift)


@triton.jit
def avalanche(h):
    """MurmurHash3's 32-bit finaliser."""
    h = (h ^ shift_right(h, 16)) * 0x85EBCA6B
    h = (h ^ shift_right(h, 13)) * 0xC2B2AE35
    return h ^ shift_right(h, 16)


@triton.jit
def hashed_uniform(seed, pos, offset):
    """The hash as a fraction in (0, 1], converted in halves that fp32 holds exactly."""
    bits = murmur3_hash32(seed, pos, offset)
    high = shift_right(bits, 16).to(tl.int32).to(tl.float32)
    low = (bits & 0xFFFF).to(tl.int32).to(tl.float32)
    return high * (1.0 / 2**16) + (low + 0.5) * (1.0 / 2**32)


@triton.jit
def philox_uniform(seed, offset, includes_zero: tl.constexpr):
    """triton-ascend's Philox takes 32-bit offsets only, and ours are token positions."""
    uniform = tl.rand(seed, offset.to(tl.int32))
    return uniform if includes_zero else tl.maximum(uniform, _TL_RAND_MIN)
