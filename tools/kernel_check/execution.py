"""Run the compiler's last IR on real tensors, to count work that depends on the data."""

import operator
import re
import struct
from dataclasses import dataclass, replace

import torch

from tools.kernel_check import hivm

_DTYPES = {
    "i1": torch.bool,
    "i8": torch.int8,
    "i16": torch.int16,
    "i32": torch.int32,
    "i64": torch.int64,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "f32": torch.float32,
}
_ORDERS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_SCALAR = {
    "addf": operator.add,
    "subf": operator.sub,
    "mulf": operator.mul,
    "negf": operator.neg,
    "xori": operator.xor,
    "shli": operator.lshift,
    "shrsi": operator.rshift,
    "maximumf": max,
    "maxnumf": max,
    "sitofp": float,
    "fptosi": int,
    "extf": float,
    "absf": abs,
    "divf": lambda a, b: (torch.tensor(a) / b).item(),
}
_VECTOR = {
    "vadd": torch.add,
    "vsub": torch.sub,
    "vmul": torch.mul,
    "vdiv": torch.div,
    "vmax": torch.maximum,
    "vmin": torch.minimum,
    "vexp": torch.exp,
    "vln": torch.log,
    "vand": operator.and_,
    "vor": operator.or_,
    "vxor": operator.xor,
    "vnot": operator.invert,
    "vshl": operator.lshift,
    "vshr": operator.rshift,
    "vabs": torch.abs,
    "vsel": torch.where,
    **dict.fromkeys(("load", "store", "copy", "vbrc", "vcast"), lambda source: source),
    "vrec": torch.reciprocal,
}
_REDUCTIONS = {"max": torch.amax, "min": torch.amin, "sum": torch.sum}


@dataclass(frozen=True)
class _Memref:
    """A masked tile may reach past its tensor, so bounds are checked only when it is used."""

    base: torch.Tensor
    offset: int
    sizes: list[int]
    strides: list[int]

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "_Memref":
        return cls(tensor, tensor.storage_offset(), [*tensor.shape], [*tensor.stride()])

    @property
    def tensor(self) -> torch.Tensor:
        return self.base.as_strided(self.sizes, self.strides, self.offset)


def _wrap(value: int | float, kind: str) -> int | float:
    if kind == "f32":
        return torch.tensor(value, dtype=torch.float32).item()
    if kind == "i1":
        return bool(value & 1)
    half = 2 ** (int(kind[1:]) - 1 if kind[1:].isdigit() else 63)
    return (int(value) + half) % (2 * half) - half


class ComputingCore(hivm.Core):
    """Counts a vector operation by its largest operand, so that a reduction is not free."""

    @staticmethod
    def argument(value: object) -> object:
        return _Memref.of(value) if isinstance(value, torch.Tensor) else value

    def evaluate(self, operation: str, rest: str, operands: list):
        dialect, _, name = operation.rpartition(".")
        if dialect == "memref" or name == "pointer_cast" or operation == "hivm.hir.bitcast":
            return self._memory(name, rest, operands)
        if dialect not in ("arith", "math") or name == "select":
            return super().evaluate(operation, rest, operands)
        kinds = re.findall(r"\w+", rest.rpartition(" : ")[2]) if " : " in rest else ["i1"]
        source, kind = kinds[0], kinds[-1]
        if name == "constant" and "f" in kind:
            return self._float(rest.split()[0], kind)
        if name == "cmpf":
            return _ORDERS[rest[1:3]](*operands)
        if name in ("shrui", "extui", "uitofp", "index_castui") or rest.startswith("u"):
            operands = [value % 2 ** int(source[1:]) for value in operands]
            if name == "cmpi":
                return _ORDERS[rest[1:3]](*operands)
            name = {"shrui": "shrsi", "uitofp": "sitofp"}.get(name, name)
        if name == "bitcast":
            return torch.tensor(operands[0], dtype=_DTYPES[source]).view(_DTYPES[kind]).item()
        rule = _SCALAR.get(name)
        value = rule(*operands) if rule else super().evaluate(operation, rest, operands)
        if value is None:
            raise NotImplementedError(f"cannot compute {operation} {rest}")
        return value if name == "cmpi" else _wrap(value, kind)

    @staticmethod
    def _float(literal: str, kind: str) -> float:
        if not literal.startswith("0x"):
            return float(literal)
        bits = bytes.fromhex(literal[2:].ljust(8 if kind == "bf16" else 0, "0"))
        return struct.unpack(">e" if kind == "f16" else ">f", bits)[0]

    def _lists(self, rest: str) -> list[list[int]]:
        groups = re.findall(r"\[([^\]]*)\]", rest.partition(" : ")[0])
        return [
            [self.values[each] if "%" in each else int(each) for each in group.split(", ") if each]
            for group in groups
        ]

    def _memory(self, name: str, rest: str, operands: list):
        source = operands[0] if operands else None
        *shape, kind = re.findall(r"memref<([\w?]+)", rest)[-1].split("x")
        if name in ("pointer_cast", "alloca"):
            return _Memref.of(torch.zeros([*map(int, shape)], dtype=_DTYPES[kind]))
        if name == "load":
            return source.tensor[tuple(operands[1:])].item()
        if name == "cast":
            return source
        if name == "bitcast":
            return _Memref.of(source.tensor.view(_DTYPES[kind]))
        if name in ("collapse_shape", "expand_shape"):
            return _Memref.of(source.tensor.view([int(size.replace("?", "-1")) for size in shape]))
        offsets, sizes, steps = self._lists(rest)
        if name == "reinterpret_cast":
            return _Memref(source.base, source.base.storage_offset() + offsets[0], sizes, steps)
        assert name == "subview", name
        offset = source.offset + sum(map(operator.mul, offsets, source.strides))
        strides = [*map(operator.mul, steps, source.strides)]
        while len(sizes) > len(shape):
            del strides[sizes.index(1)], sizes[sizes.index(1)]
        return replace(source, offset=offset, sizes=sizes, strides=strides)

    def _operands(self, group: str, rest: str) -> list[torch.Tensor]:
        found = re.search(rf"\b{group}\((.*?) : (.*?)\)", rest)
        names = found[1].split(", ") if found else []
        values = [self.values[name] for name in names]
        return [v.tensor if isinstance(v, _Memref) else torch.tensor(v) for v in values]

    def perform(self, operation: str, rest: str) -> None:
        name = operation.removeprefix("hivm.hir.")
        if operation == "memref.store":
            value, target, *index = (self.values[each] for each in hivm.names_in(rest))
            target.tensor[tuple(index)] = value
        elif "outs(" in rest:
            inputs, outputs = self._operands("ins", rest), self._operands("outs", rest)
            results = self._compute(name, rest, inputs, outputs[0])
            for output, result in zip(outputs, results, strict=True):
                output.copy_(result.clone())
            if name in ("load", "store"):
                self.work["bytes"] += outputs[0].numel() * outputs[0].element_size()
            else:
                self.work["vector ops"] += 1
                self.work["elements"] += max(each.numel() for each in inputs + outputs)

    def _compute(self, name: str, rest: str, inputs: list, output: torch.Tensor) -> list:
        if name == "varange":
            (start,), (step,) = self._lists(rest)
            return [start + step * torch.arange(len(output))]
        if name == "vcmp":
            mode = re.search(r"compare_mode = <(\w+)>", rest)
            return [_ORDERS[mode[1] if mode else "eq"](*inputs)]
        if name == "vcumsum":
            return [inputs[0].cumsum(-1)]
        if name == "vreduce":
            kind, axis = re.search(r"<(\w+)>.*reduce_dims = \[(\d)\]", rest).groups()
            if kind.startswith("max_with_index"):
                return inputs[0].max(int(axis), keepdim=True)
            return [_REDUCTIONS[kind](inputs[0], int(axis), keepdim=True)]
        if name == "vshr" and "is_signed : false" in rest:
            return [inputs[0].long() % 2 ** (8 * output.element_size()) >> inputs[1]]
        if name == "custom":  # A function of the vendor's library, such as "log1p_fp32".
            return [getattr(torch, re.search(r'symbol = "([^_]+)', rest)[1])(*inputs)]
        if name == "vsel":
            inputs[0] = inputs[0].bool()
        if name == "vcast" and inputs[0].is_floating_point() and not output.is_floating_point():
            return [inputs[0].trunc() if "<trunc>" in rest else inputs[0].round()]
        return [_VECTOR[name](*inputs)]
