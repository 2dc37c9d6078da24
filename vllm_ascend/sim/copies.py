"""Copies between the host and the device."""

import warnings
from typing import Any

import torch

from vllm_ascend.sim import hazards, streams
from vllm_ascend.sim.launch import host_alias

# The arrays of a batch take 72 bytes a copy, on a stack that may be as small as 2 MiB.
MAX_BATCH = (2 << 20) // 72


def copy(target: torch.Tensor, source: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
    # Raise now for a bad shape, as PyTorch does, although the copy may run later.
    source = source.expand(target.shape)
    if target.numel() == 0:
        return target
    if target.is_cpu:
        _download(target, source, non_blocking and target.is_pinned())
    elif source.is_cpu:
        _upload(target, source, non_blocking)
    else:
        _submit("copy", target, source)
    return target


def copy_each(
    targets: list[torch.Tensor], sources: list[torch.Tensor], non_blocking: bool = False
) -> None:
    """`torch._foreach_copy_`. Between the host and the device it is one batch of raw copies."""
    pairs = list(zip(targets, sources, strict=True))
    directions = {(target.is_cpu, source.is_cpu) for target, source in pairs}
    if directions in ({(True, False)}, {(False, True)}):
        _check_batch(pairs, non_blocking)
    for target, source in pairs:
        copy(target, source, non_blocking)


def _check_batch(pairs: list[tuple[torch.Tensor, torch.Tensor]], non_blocking: bool) -> None:
    """op-plugin's memcpyBatch passes on addresses and lengths (ForeachCopyKernelOpApi.cpp)."""
    if len(pairs) > MAX_BATCH:
        raise RuntimeError(f"A batch of {len(pairs)} copies could overflow torch_npu's stack.")
    for target, source in pairs:
        is_raw = target.is_contiguous() and source.is_contiguous()
        if not is_raw or (target.shape, target.dtype) != (source.shape, source.dtype):
            raise RuntimeError("A batch of copies ignores strides, and converts nothing.")
        on_host, on_device = (target, source) if target.is_cpu else (source, target)
        for byte in _ends(on_device):
            if torch.ops.npu_sim.pool_of.default(byte.data_ptr()) < 0:
                raise streams.device_error(107000, "A copy reaches outside the device's memory")
        if non_blocking and not all(host_alias(byte).is_pinned() for byte in _ends(on_host)):
            raise RuntimeError("A batch of copies with unpinned memory would make the host wait.")


def _ends(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    flat = tensor.view(-1)
    return flat[:1], flat[-1:]


def _submit(name: str, target: torch.Tensor, source: torch.Tensor) -> None:
    host_target = host_alias(target)
    host_source = host_alias(source)
    task = streams.Task(name, lambda: host_target.copy_(host_source), tensors=[target, source])
    streams.current().submit(task)


def _upload(target: torch.Tensor, source: torch.Tensor, non_blocking: bool) -> None:
    if not (non_blocking and source.is_pinned()):
        streams.forbid_during_capture("A blocking copy, or one from unpinned memory,")
        source = source.clone()
    _submit("upload", target, source)
    if not non_blocking:
        streams.wait_for_current()


def _download(target: torch.Tensor, source: torch.Tensor, non_blocking: bool) -> None:
    streams.forbid_during_capture("A copy to the host")
    in_flight = torch.empty_like(target)
    _submit("download", in_flight, source)
    hazards.on_early_reuse(
        source, streams.current(), lambda: in_flight.fill_(_poison(in_flight.dtype))
    )
    # Until it is awaited, a card's result may be missing or half there.
    target.fill_(_poison(target.dtype))
    streams.deliver_when_awaited(streams.current(), lambda: host_alias(target).copy_(in_flight))
    if not non_blocking:
        streams.wait_for_current()


def _poison(dtype: torch.dtype) -> float:
    if dtype.is_floating_point:
        return float("nan")
    if dtype == torch.bool:
        return True
    return torch.iinfo(dtype).max // 2


def read_scalar(tensor: torch.Tensor) -> float:
    return tensor.cpu().item()


def convert(tensor: torch.Tensor, **options: Any) -> torch.Tensor:
    """`Tensor.to`, which on the device answers a request for fp64 with fp32."""
    if options.get("dtype") == torch.float64 and options.get("device", tensor.device).type != "cpu":
        warnings.warn("The NPU has no fp64: using fp32.", stacklevel=1)
        options["dtype"] = torch.float32
    generic = torch._C.DispatchKey.CompositeExplicitAutograd
    return torch.ops.aten._to_copy.default._op_dk(generic, tensor, **options)
