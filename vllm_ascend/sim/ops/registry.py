"""How a vendor operator is declared."""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from vllm_ascend.sim.launch import Function, Operator, save_call

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
KERNELS: dict[str, Function] = {}


def require(condition: object, rule: str) -> None:
    if not condition:
        # Operators reject their arguments with CANN's ACLNN_ERR_INNER_TILING_ERROR.
        raise RuntimeError(f"NPU operator failed: {rule} (error code is 561002)")


def vendor_op(schema: str) -> Callable[[Function], Function]:
    """Registers a function that checks its arguments and launches the work."""

    def register(function: Function) -> Function:
        name = schema.split("(")[0]
        modelled = inspect.signature(function).parameters
        open_ended = any(p.kind is p.VAR_KEYWORD for p in modelled.values())

        def kernel(*args: Any, **kwargs: Any) -> Any:
            unknown = kwargs.keys() - modelled.keys()
            if unknown and not open_ended:
                raise NotImplementedError(f"The software NPU's {name} has no {sorted(unknown)}.")
            results = function(*args, **kwargs)
            save_call(name, args, kwargs, results)
            return results

        KERNELS[schema] = kernel
        return function

    return register


def launch(name: str, compute: Function, *args: Any, shapes: Function | None = None) -> Any:
    """Runs `compute` on the device. Unless `shapes` is given, it must accept meta tensors."""
    return Operator(name, compute, shapes or compute)(*args)
