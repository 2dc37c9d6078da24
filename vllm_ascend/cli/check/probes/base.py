"""A probe yields pairs: a result from the device, and what it should be."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

from vllm_ascend.cli.check.isolation import describe
from vllm_ascend.cli.check.report import Finding
from vllm_ascend.graph.acl_graph import AclGraph, capture

T = TypeVar("T")
Pairs = Iterator[tuple[Tensor, Any]]
Probe = Callable[..., Pairs]
PROBES: dict[str, Probe] = {}
ROWS = 67  # More than the vector cores, and no multiple of them.
# Of the largest expected value. bf16 rounds each step by up to 1 part in 256.
TOLERANCE = {torch.bfloat16: 0.02, torch.float16: 0.004, torch.float32: 1e-4}


class Unavailable(Exception):
    """This machine lacks what the probe needs."""


def probe(name: str, *args: Any, **options: Any) -> Callable[[Probe], Probe]:
    def register(function: Probe) -> Probe:
        PROBES[name] = functools.partial(function, *args, **options)
        return function

    return register


def noise(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape).to(dtype)


def npu(values: Any, dtype: torch.dtype | None = None) -> Tensor:
    return torch.as_tensor(values, dtype=dtype).to("npu")


def captured(work: Callable[[], T]) -> tuple[AclGraph, T]:
    work()  # Kernels compile at their first launch.
    graph = AclGraph()
    with capture(graph):
        return graph, work()


def difference(result: Tensor, expected: Any) -> str | None:
    result = result.cpu()
    expected = torch.as_tensor(expected)
    if result.shape != expected.shape:
        return f"The shape is {tuple(result.shape)}, not {tuple(expected.shape)}."
    if result.is_floating_point():
        slack = TOLERANCE[result.dtype] * expected.float().nan_to_num(0, 0, 0).abs().max().item()
        wrong = ~torch.isclose(result.float(), expected.float(), rtol=0, atol=slack)
    else:
        wrong = result != expected
    if not wrong.any():
        return None
    first = tuple(wrong.nonzero()[0].tolist())
    return (
        f"{wrong.sum()} of {wrong.numel()} values are wrong. "
        f"At {list(first)} it is {result[first].item():.6g}, not {expected[first].item():.6g}."
    )


@torch.inference_mode()
def run(name: str) -> Finding:
    torch.manual_seed(0)
    try:
        differences = [difference(*pair) for pair in PROBES[name]()]
        torch.npu.synchronize()  # A card reports an operator's failure later.
    except Unavailable as reason:
        return Finding("skip", name, str(reason))
    except Exception as error:
        return Finding("FAIL", name, describe(error))
    for number, text in enumerate(differences, start=1):
        if text:
            return Finding("FAIL", name, f"Result {number} of {len(differences)}: {text}")
    return Finding("ok", name)


def device_recovered() -> bool:
    """After some errors a card refuses all further work from the process."""
    try:
        torch.npu.synchronize()
        return npu([1]).add(1).item() == 2
    except RuntimeError:
        return False
