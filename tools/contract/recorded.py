"""What the end-to-end tests asked of the software NPU, put to the wheel."""

import json
import operator
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torchgen.model import FunctionSchema

from tools.contract import vendor
from tools.contract.interface import Verdicts

ATTENTION = ("fused_infer", "lightning_indexer", "sparse_flash", "chunk_gated")


def read(trace: Path, topic: str) -> list[dict[str, Any]]:
    files = trace.glob(f"{topic}-*.jsonl")
    # An engine that is killed may leave half a line.
    lines = {line for file in files for line in file.read_text().split("\n")[:-1]}
    return [json.loads(line) for line in sorted(lines)]


def _map_tensors(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, torch.Tensor) or (isinstance(value, dict) and "stride" in value):
        return function(value)
    if isinstance(value, dict):
        return {key: _map_tensors(function, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_tensors(function, item) for item in value]
    return value


def _allocate(tensor: dict[str, Any]) -> torch.Tensor:
    dtype = getattr(torch, tensor["dtype"].removeprefix("torch."))
    allocated = torch.empty_strided(
        tensor["shape"], tensor["stride"], dtype=dtype, device=tensor["device"]
    )
    if "format" in tensor:
        return torch.ops.npu.npu_format_cast(allocated, tensor["format"])
    return allocated


def _as_on_a_card(tensor: dict[str, Any], has_lse: bool) -> dict[str, Any]:
    """Undoes the tests' fp32 attention. A log-sum-exp is fp32 on a card too."""
    relaxed = tensor["dtype"] == "torch.float32" and (tensor["shape"][-1] > 1 or not has_lse)
    return tensor | {"dtype": "torch.bfloat16"} if relaxed else tensor


def _fault_in(call: dict[str, Any]) -> str | None:
    if any(name in call["op"] for name in ATTENTION):
        has_lse = "lightning_indexer" not in call["op"]
        call = _map_tensors(lambda tensor: _as_on_a_card(tensor, has_lse), call)
    if call["op"] == "npu_moe_distribute_combine_v2":
        rows, *others = call["args"]
        call = call | {
            "args": [_as_on_a_card(rows, has_lse=False), *others],
            "results": _as_on_a_card(call["results"], has_lse=False),
        }
    args, kwargs = _map_tensors(_allocate, (call["args"], call["kwargs"]))
    vendor.take_cann_calls()
    try:
        results = operator.attrgetter(call["op"])(torch.ops.npu)(*args, **kwargs)
    except (AttributeError, RuntimeError) as error:
        return str(error).splitlines()[0][:300]
    if legacy := vendor.legacy_launches(vendor.take_cann_calls()):
        return legacy

    def summary(tensor: Any) -> str:
        fields = (
            tensor if isinstance(tensor, dict) else dict(shape=tensor.shape, dtype=tensor.dtype)
        )
        # CANN chooses a workspace's size.
        shape = "" if call["op"].endswith("workspace") else list(fields["shape"])
        return f"{fields['dtype']}{shape}"

    theirs, ours = _map_tensors(summary, (results, call["results"]))
    return None if theirs == ours else f"the wheel returns {theirs}, and the software NPU {ours}"


def calls(recorded: list[dict[str, Any]]) -> Verdicts:
    torch.npu.config.allow_internal_format = True  # As the plugin has it, once it casts to NZ.
    for call in recorded:
        yield call["op"], _fault_in(call)


def _has_kernel(name: str, key: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(name, key)


def _parsed(schema: torch.FunctionSchema) -> FunctionSchema:
    """torchgen reads a schema without its namespace."""
    return FunctionSchema.parse(str(schema).removeprefix("aten::"))


def _runs_on_the_npu(name: str) -> bool:
    if _has_kernel(name, "PrivateUse1"):
        return True
    if not _has_kernel(name, "CompositeExplicitAutogradNonFunctional"):
        return False
    # A structured operator: PyTorch allocates the result and calls its `out` form.
    base, _, overload = name.partition(".")
    signature = _parsed(torch._C._get_schema(base, overload)).signature()
    for schema in torch._C._jit_get_schemas_for_operator(base.removesuffix("_")):
        if any(argument.is_out for argument in schema.arguments):
            form = _parsed(schema)
            if form.signature() == signature:
                return _has_kernel(f"aten::{form.name}", "PrivateUse1")
    return False


def aten(recorded: list[dict[str, Any]]) -> Verdicts:
    for entry in recorded:
        runs = _runs_on_the_npu(entry["op"])
        yield entry["op"], None if runs else "the wheel has no kernel, so it would run on the CPU"
