"""These tests run on the NPU, or on an NVIDIA GPU when no NPU is selected (see docs/kernels.md)."""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from functools import cache
from types import ModuleType

import pytest
import torch


@pytest.fixture(scope="package", autouse=True)
def device():
    from vllm_ascend.kernels.layers import tiling
    from vllm_ascend.kernels.runner import overrides

    overrides.register()
    with pytest.MonkeyPatch.context() as patch:
        if not hasattr(torch, "npu") and torch.cuda.is_available():
            patch.setattr(tiling, "vector_cores", lambda: 40)  # It asks torch.npu.
            yield "cuda"
        else:
            yield "npu"


@pytest.fixture(autouse=True)
def seeded() -> None:
    torch.manual_seed(0)


@pytest.fixture(scope="package")
def versions() -> Callable[[str], tuple[ModuleType, ModuleType]]:
    """A module of vLLM's runner as we run it, and a second copy with its own kernels intact."""

    @cache
    def load(path: str) -> tuple[ModuleType, ModuleType]:
        ours = importlib.import_module(f"vllm.v1.worker.gpu.{path}")
        spec = importlib.util.spec_from_file_location(f"stock_{path}", ours.__file__)
        stock = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(stock)
        return ours, stock

    return load
