"""The one-bit-per-token masks of grammars and prompts."""

import triton
import triton.language as tl


@triton.jit
def powers_of_two(exponents):
    """As floats, built in their exponent field: a shift by a vector becomes a scalar loop."""
    return ((exponents + 127) << 23).to(tl.float32, bitcast=True)


@triton.jit
def load_bits(words, start, vocab_size, BLOCK: tl.constexpr):
    """The bits of tokens start..start + BLOCK, as booleans."""
    offsets = start // 32 + tl.arange(0, BLOCK // 32)
    packed = tl.load(words + offsets, mask=offsets < tl.cdiv(vocab_size, 32), other=0)
    bit = tl.arange(0, 32)
    powers = powers_of_two(tl.minimum(bit, 30)).to(tl.int32)
    powers = tl.where(bit == 31, -powers - powers, powers)
    return tl.reshape(packed[:, None] & powers[None, :], (BLOCK,)) != 0


@triton.jit
def pack_bits(bits):
    """One word for each 32 booleans. Its halves are summed apart, which fp32 does exactly."""
    bit = tl.arange(0, 32)[None, :]
    powers = powers_of_two(bit & 15)
    values = tl.reshape(tl.where(bits, 1.0, 0.0), (bits.shape[0] // 32, 32))
    low = tl.sum(values * tl.where(bit < 16, powers, 0.0), axis=1).to(tl.int32)
    high = tl.sum(values * tl.where(bit < 16, 0.0, powers), axis=1).to(tl.int32)
    return low | (high << 16)
