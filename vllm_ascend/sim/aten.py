"""PyTorch's own operators on the device."""

import functools
from typing import Any

import torch

from vllm_ascend.sim import copies, streams, trace
from vllm_ascend.sim.launch import Function, Operator, host_alias, map_tensors, tensors_in

# Their results' shapes or values reach the host, so on a card they wait for the device.
WAITING_TAGS = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
INDEXING = {"aten::index", "aten::_index_put_impl_"}
MATMULS = {"aten::mm", "aten::addmm", "aten::bmm"}


def bind(library: torch.library.Library) -> None:
    library.impl("copy_", copies.copy, "PrivateUse1")
    library.impl("_foreach_copy_", copies.copy_each, "PrivateUse1")
    library.impl("_to_copy", copies.convert, "PrivateUse1")
    library.impl("_local_scalar_dense", copies.read_scalar, "PrivateUse1")
    library.impl("record_stream", streams.record_stream, "PrivateUse1")
    # Operators are bound one by one, because a composite kernel would outrank a backend fallback.
    taken = set(torch._C._dispatch_get_registrations_for_dispatch_key("PrivateUse1"))
    for name in torch._C._dispatch_get_registrations_for_dispatch_key("CPU"):
        if name.startswith("aten::") and name not in taken:
            library.impl(name, functools.partial(_dispatch, name), "PrivateUse1")


def _dispatch(name: str, /, *args: Any, **kwargs: Any) -> Any:
    return _kernel(name)(*args, **kwargs)


@functools.cache
def _kernel(name: str) -> "_Kernel":
    return _Kernel(name)


class _Kernel:
    def __init__(self, name: str) -> None:
        packet, _, overload = name.removeprefix("aten::").partition(".")
        self.op = getattr(getattr(torch.ops.aten, packet), overload or "default")
        schema = self.op._schema
        if self.op.is_view:
            raise NotImplementedError(f"The software NPU has no {name}.")
        self.written = [
            (index, argument.name)
            for index, argument in enumerate(schema.arguments)
            if argument.alias_info is not None
        ]
        # A scalar operand reaches Python as a number, which most operators refuse to take back.
        takes_numbers = torch._C._should_allow_numbers_as_tensors(packet)
        self.tensor_operands = [
            index
            for index, argument in enumerate(schema.arguments)
            if isinstance(argument.type, torch.TensorType) and not takes_numbers
        ]
        self.num_returns = len(schema.returns)
        self.indexes = schema.name in INDEXING
        self.waits = not self.indexes and bool(WAITING_TAGS & set(self.op.tags))
        compute = _accumulating_in_fp32(self.op) if schema.name in MATMULS else self.op
        self.operator = Operator(name, compute, None if self.written else self.op)
        trace.save("aten", {"op": name})

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        args = tuple(
            torch.tensor(arg, device="cpu")
            if isinstance(arg, int | float) and index in self.tensor_operands
            else arg
            for index, arg in enumerate(args)
        )
        waits = self.waits
        if self.indexes:
            args = (args[0], *map_tensors(lambda t: t.to(args[0].device), args[1:]))
            waits = any(index.dtype == torch.bool for index in tensors_in(args[1]))
        if waits:
            streams.wait_for_current()
        if "device" in kwargs:
            kwargs["device"] = "cpu"
        if kwargs.get("generator") is not None:
            kwargs["generator"] = _draw_from(kwargs["generator"])
        written = [kwargs[name] if name in kwargs else args[i] for i, name in self.written]
        if any(t.numel() == 0 for t in tensors_in(kwargs)):
            self._size_outputs(args, kwargs, written)
        results = self.operator(*args, **kwargs)
        if not written or not self.num_returns:
            return results
        return written[0] if self.num_returns == 1 else tuple(written)

    def _size_outputs(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], written: list[Any]
    ) -> None:
        """An empty `out=` tensor takes its shape from the operator."""
        device = "cpu" if self.waits else "meta"
        stand_ins = {
            id(t): t if t.is_cpu else host_alias(t).to(device, copy=True)
            for t in tensors_in((args, kwargs))
        }
        args, kwargs = map_tensors(lambda t: stand_ins[id(t)], (args, kwargs))
        self.op(*args, **kwargs)
        for output in tensors_in(written):
            output.resize_(stand_ins[id(output)].shape)


def _draw_from(generator: torch.Generator) -> torch.Generator:
    host = torch.Generator().manual_seed(generator.initial_seed())
    generator.manual_seed(int(torch.randint(2**62, (), generator=host, device="cpu")))
    return host


def _accumulating_in_fp32(matmul: Function) -> Function:
    """Most CPUs multiply 16-bit matrices slowly, except by a few rows."""

    def compute(*args: torch.Tensor, **kwargs: Any) -> torch.Tensor:
        dtype = args[0].dtype
        num_rows = args[-2].shape[-2]
        if num_rows <= 5 or "out" in kwargs or any(a.dtype != dtype for a in args):
            return matmul(*args, **kwargs)
        return matmul(*(a.float() for a in args), **kwargs).to(dtype)

    return compute
