"""Skips a Triton launch that has no programs.

Cause: CUDA's launcher does nothing for an empty grid and vLLM relies on it, as early as the
sampler's warm-up. On an NPU it is an error. Remove when triton-ascend skips it too.
"""

from collections.abc import Callable
from typing import Any

from triton.runtime.jit import KernelInterface

launcher_for = KernelInterface.__getitem__


def _launcher_for(self: KernelInterface, grid: Any) -> Callable[..., Any]:
    if not callable(grid) and 0 in grid:
        return lambda *args, **kwargs: None
    return launcher_for(self, grid)


def apply() -> None:
    KernelInterface.__getitem__ = _launcher_for
