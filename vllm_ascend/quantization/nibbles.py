"""Takes packed int4 values apart on the AI cores.

On A2 and A3 every shift runs on the AI CPU, and so does a mask of int8 (ops-math's left_shift.cpp
and bitwiseand.cpp). So bytes are masked four at a time, and shifted by arithmetic.
"""

import torch
from torch import Tensor

LOW_HALVES = 0x0F0F0F0F  # Of the four bytes of an int32.
LOW_SIGNS = 0x08080808
SIGN_BITS = ~0x77777777  # Flipping these adds 8 to each value, or takes that away again.


def low_plus_8(pairs: Tensor) -> Tensor:
    """For each byte of two's complement values, 8 more than its low one, as int8."""
    return ((pairs.view(torch.int32) & LOW_HALVES) ^ LOW_SIGNS).view(torch.int8)


def high_times_16(pairs: Tensor) -> Tensor:
    """For each byte of two's complement values, 16 times its high one, as int8."""
    return (pairs.view(torch.int32) & ~LOW_HALVES).view(torch.int8)


def moved_up(words: Tensor) -> Tensor:
    """The low half of each byte of an int32, as its high half."""
    return low_plus_8(words).half().sub_(8).mul_(16).to(torch.int8).view(torch.int32)


def moved_down(words: Tensor) -> Tensor:
    """The high half of each byte of an int32, as its low half."""
    return high_times_16(words).half().mul_(1 / 16).to(torch.int8).view(torch.int32) & LOW_HALVES
