"""The arithmetic that several probes compare with, in plain fp32 on the host."""

import torch
import torch.nn.functional as F
from torch import Tensor

EPS = 1e-6


def normed(x: Tensor, weight: Tensor | float = 1) -> Tensor:
    return F.rms_norm(x.float(), x.shape[-1:], eps=EPS) * weight


def swiglu(x: Tensor) -> Tensor:
    gate, up = x.float().chunk(2, dim=-1)
    return F.silu(gate) * up


def rotary_table(size: int, positions: int = 500) -> Tensor:
    """Cosines, then sines, of random angles."""
    angles = 6 * torch.rand(positions, size // 2)
    return torch.cat([angles.cos(), angles.sin()], dim=1)


def rotated(x: Tensor, angles: Tensor, neox: bool = True) -> Tensor:
    """Each pair is a complex number. `angles` are rows of a table, one for all of a row's heads."""
    turn = torch.complex(*angles.float().unsqueeze(-2).chunk(2, dim=-1))
    if neox:
        real, imaginary = x.float().chunk(2, dim=-1)
    else:
        real, imaginary = x[..., ::2].float(), x[..., 1::2].float()
    turned = torch.view_as_real(torch.complex(real, imaginary) * turn)
    return (turned.mT if neox else turned).flatten(-2).view_as(x)


def end_rotated(x: Tensor, angles: Tensor) -> Tensor:
    """As DeepSeek's: the last values of each head turn, in interleaved pairs."""
    start, end = x.float().tensor_split([-angles.shape[-1]], dim=-1)
    return torch.cat([start, rotated(end, angles, neox=False)], dim=-1)


def good_picks(
    query: Tensor, weights: Tensor, keys: Tensor, picks: Tensor, count: int
) -> tuple[Tensor, int]:
    """How many of an indexer's `picks` for one row are among the best, and how many should be.

    Rounding may swap keys whose scores are within 1% of the largest.
    """
    scores = weights.float() @ (query.float() @ keys.float().T).relu()
    best = scores.topk(min(count, len(keys))).values
    picked = scores[picks[(picks >= 0) & (picks < len(keys))].unique()]
    return (picked >= best[-1] - 0.01 * scores.abs().max()).sum(), len(best)
