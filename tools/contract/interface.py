"""The names that we use, and the schemas that the software NPU declares."""

import ast
import operator
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
import torch_npu

Verdicts = Iterator[tuple[str, str | None]]


def names_in_use(package: Path) -> set[str]:
    """Ours, and those that the software NPU's torch.npu offers to vLLM."""
    names = set()
    for file in package.rglob("*.py"):
        if "sim" in file.relative_to(package).parts:
            continue
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load):
                names.add(ast.unparse(node))
            elif isinstance(node, ast.ImportFrom):
                names.update(f"{node.module}.{alias.name}" for alias in node.names)
    from vllm_ascend.sim import npu

    for name, value in vars(npu).items():
        if name[0] != "_" and getattr(value, "__module__", "").startswith(("torch", "vllm_ascend")):
            names.add(f"torch.npu.{name}")
    return {name for name in names if re.fullmatch(r"(torch_npu|torch\.npu)(\.\w+)+", name)}


def names(used: Iterable[str]) -> Verdicts:
    for name in sorted(used):
        root, _, path = name.partition(".")
        try:
            operator.attrgetter(path)(torch if root == "torch" else torch_npu)
            yield name, None
        except AttributeError:
            yield name, "the wheel has no such name"


def software_schemas() -> list[str]:
    from vllm_ascend.sim.ops import registry

    return list(registry.KERNELS)


def schemas(declared: Iterable[str]) -> Verdicts:
    for text in declared:
        ours = torch._C.parse_schema(f"npu::{text}")
        try:
            theirs = torch._C._get_schema(ours.name, ours.overload_name)
        except RuntimeError:
            yield ours.name, "the wheel has no such operator"
            continue
        fault = None if str(ours) == str(theirs) else f"the wheel's is {theirs}"
        yield text.partition("(")[0], fault
