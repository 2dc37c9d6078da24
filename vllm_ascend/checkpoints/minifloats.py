"""Matrices that are saved in FP8 or FP4 with scales, and how the host reads any part of one."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
# DeepSeek-V4 saves two FP4 values in an int8, and the other tools in a uint8.
FP4_PAIRS = (torch.uint8, torch.int8, torch.float4_e2m1fn_x2)
# A scale of one of these is a power of two, saved as its exponent plus 127.
EXPONENTS = (torch.uint8, torch.float8_e8m0fnu)
MXFP4_GROUP = 32
NVFP4_GROUP = 16

# The rows and columns that share a scale. None stands for all of them.
Block = tuple[int | None, int | None]
BY_CHANNEL: Block = (1, None)
BY_TENSOR: Block = (None, None)

_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_FP4_VALUES = (*_MAGNITUDES, *(-magnitude for magnitude in _MAGNITUDES))
# Both fp32 values of each byte, the low nibble's first, as one int64 that a single look-up fetches.
_FP4_TABLE = torch.tensor(
    [value for byte in range(256) for value in (_FP4_VALUES[byte & 15], _FP4_VALUES[byte >> 4])],
    dtype=torch.float32,
    device="cpu",
).view(torch.int64)
_FP8_OVER_FP16 = 256  # Their exponents' biases are 7 and 15.


@dataclass(frozen=True)
class ScaledMatrix:
    """Any axes before the last two number experts. Nothing is read until `read` is called."""

    codes: Tensor
    scales: Tensor  # One for each block, counting the blocks that an edge cuts short.
    block: tuple[int, int]
    # NVFP4 has a second scale for each whole matrix. ModelOpt multiplies by it, and
    # compressed-tensors divides.
    factor: Tensor | None = None
    divisor: Tensor | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return shape_of(self.codes)

    def read(self, box: tuple[slice, ...]) -> Tensor:
        """The weights within a range of each axis, in a new tensor of fp32."""
        *experts, rows, columns = box
        # This is the longest run of columns that never crosses from one block into the next.
        run = math.gcd(self.block[1], columns.start, columns.stop)
        scales = self._scales_of_runs(box, run)
        if self.codes.dtype == FP8:
            weights = _fp8_as_fp16(self.codes[box]).float()
            scales = scales * _FP8_OVER_FP16
        else:
            weights = _fp4_columns(self.codes[(*experts, rows)], columns)
        weights.unflatten(-1, (-1, run)).mul_(scales.unsqueeze(-1))
        return weights

    def _scales_of_runs(self, box: tuple[slice, ...], run: int) -> Tensor:
        *experts, rows, columns = box
        block_rows = torch.arange(rows.start, rows.stop, rows.step or 1) // self.block[0]
        block_columns = torch.arange(columns.start, columns.stop, run) // self.block[1]
        first_row, first_column = int(block_rows[0]), int(block_columns[0])
        saved = self.scales[tuple(experts)]
        saved = saved[..., first_row : block_rows[-1] + 1, first_column : block_columns[-1] + 1]
        scales = _scale_values(saved)
        if self.factor is not None:
            scales = scales * self.factor[tuple(experts)].float()
        if self.divisor is not None:
            scales = scales / self.divisor[tuple(experts)].float()
        if scales.shape[-1] != len(block_columns):
            scales = scales.index_select(-1, block_columns - first_column)
        return scales.index_select(-2, block_rows - first_row)


def shape_of(codes: Tensor) -> tuple[int, ...]:
    """The shape of the weights that saved codes stand for."""
    values_in_a_byte = 1 if codes.dtype == FP8 else 2
    return *codes.shape[:-1], codes.shape[-1] * values_in_a_byte


def _fp8_as_fp16(codes: Tensor) -> Tensor:
    """Moves the bits into an fp16, which then holds exactly 1/256 of each finite value.

    PyTorch's own cast goes element by element, and takes ten times as long.
    """
    bits = codes.view(torch.int8).to(torch.int16).mul_(1 << 7)
    return bits.bitwise_and_(~(1 << 14)).view(torch.float16)  # Widening had repeated the sign.


def _fp4_columns(codes: Tensor, columns: slice) -> Tensor:
    pairs = codes.view(torch.uint8)[..., columns.start // 2 : (columns.stop + 1) // 2]
    values = _FP4_TABLE.index_select(0, pairs.int().flatten()).view(pairs.shape).view(torch.float32)
    return values.narrow(-1, columns.start % 2, columns.stop - columns.start)


def _scale_values(saved: Tensor) -> Tensor:
    if saved.dtype in EXPONENTS:
        return (saved.view(torch.uint8).float() - 127).exp2()
    if saved.dtype == FP8:
        return _fp8_as_fp16(saved).float() * _FP8_OVER_FP16
    return saved.float()
