"""Runs an operator on the device: its CPU implementation, over the same bytes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from vllm_ascend.sim import streams, trace
from vllm_ascend.sim.layout import NZ, layout_of

Function = Callable[..., Any]
# torch_npu's per-operator dtype lists leave these out, or convert them silently.
UNCOMPUTABLE = (torch.float64, torch.uint64)


def host_alias(tensor: torch.Tensor) -> torch.Tensor:
    return torch.ops.npu_sim.host_alias.default(tensor)


def scratch(size: int) -> torch.Tensor:
    """An operator's workspace. It counts as device memory, and costs the host none."""
    return torch.ops.npu_sim.scratch.default(size)


def map_tensors(function: Callable[[torch.Tensor], Any], value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, list | tuple):
        return type(value)([map_tensors(function, item) for item in value])
    if isinstance(value, dict):
        return {key: map_tensors(function, item) for key, item in value.items()}
    return value


def tensors_in(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)
    elif isinstance(value, dict):
        for item in value.values():
            yield from tensors_in(item)


def _freeze(tensor: torch.Tensor) -> torch.Tensor:
    """A host scalar is copied into the task, so a graph never sees it change."""
    return tensor.clone() if tensor.is_cpu else host_alias(tensor)


def _shape_only(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_cpu:
        return tensor
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _allocate_like(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_like(tensor, device="npu")


def _upload(tensor: torch.Tensor) -> torch.Tensor:
    result = _allocate_like(tensor)
    host_alias(result).copy_(tensor)
    return result


@dataclass
class Operator:
    name: str
    compute: Function  # On host tensors.
    shapes: Function | None = None  # On meta tensors; None if it only writes into its arguments.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        inputs = list(tensors_in((args, kwargs)))
        self._check_placement(inputs)
        host_args, host_kwargs = map_tensors(_freeze, (args, kwargs))
        stream = streams.current()
        if stream.runs_now:
            stream.count_finished_launch(self.name)
            results = self.compute(*host_args, **host_kwargs)
            results = map_tensors(_upload, results) if self.shapes else None
            stream.touched(self.name, tensors_in((inputs, results)))
            return results

        results = None
        if self.shapes:
            meta_args, meta_kwargs = map_tensors(_shape_only, (args, kwargs))
            results = map_tensors(_allocate_like, self.shapes(*meta_args, **meta_kwargs))
        outputs = list(tensors_in(results))
        host_outputs = [host_alias(output) for output in outputs]

        def run() -> None:
            computed = self.compute(*host_args, **host_kwargs)
            for output, value in zip(host_outputs, tensors_in(computed), strict=False):
                output.copy_(value)

        on_device = [tensor for tensor in inputs + outputs if not tensor.is_cpu]
        stream.submit(streams.Task(self.name, run, tensors=on_device))
        return results

    def _check_placement(self, inputs: list[torch.Tensor]) -> None:
        devices = {t.device for t in inputs if t.dim() or not t.is_cpu}
        if len(devices) > 1:
            raise RuntimeError(
                f"{self.name}: expected all tensors to be on the same device, "
                f"but found {sorted(map(str, devices))}."
            )
        for tensor in inputs:
            if tensor.dtype in UNCOMPUTABLE and not tensor.is_cpu:
                raise RuntimeError(f"{self.name}: the NPU does not compute in {tensor.dtype}.")


def save_call(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], results: object) -> None:
    """Describes a call, so that the real torch_npu can be asked about it later."""
    if trace.FOLDER:
        call = {"op": name, "args": args, "kwargs": kwargs, "results": results}
        trace.save("calls", map_tensors(_describe, call))


def _describe(tensor: torch.Tensor) -> dict[str, object]:
    description = {
        "shape": list(tensor.shape),
        "stride": tensor.stride(),
        "dtype": str(tensor.dtype),
        "device": tensor.device.type,
    }
    if layout_of(tensor) == NZ:
        description["format"] = NZ
    return description
