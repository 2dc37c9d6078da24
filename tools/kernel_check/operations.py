"""What each scalar and vector operation of the compiler's last IR computes."""

import math
import operator
import re
import struct
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

DTYPES = {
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


def _same(value):
    return value


def _divide(a: int, b: int) -> int:
    """Rounds towards zero."""
    return a // b if (a < 0) == (b < 0) else -(-a // b)


_SCALAR = {
    **dict.fromkeys(("addi", "addf"), operator.add),
    **dict.fromkeys(("subi", "subf"), operator.sub),
    **dict.fromkeys(("muli", "mulf"), operator.mul),
    **dict.fromkeys(("shrsi", "shrui"), operator.rshift),
    **dict.fromkeys(("divsi", "divui"), _divide),
    **dict.fromkeys(("remsi", "remui"), lambda a, b: a - _divide(a, b) * b),
    **dict.fromkeys(("maxsi", "maxui"), max),
    **dict.fromkeys(("minsi", "minui"), min),
    **dict.fromkeys(("index_cast", "index_castui", "extsi", "extui", "trunci"), _same),
    **dict.fromkeys(("sitofp", "uitofp", "extf", "truncf"), float),
    "ceildivsi": lambda a, b: -(-a // b),
    "andi": operator.and_,
    "ori": operator.or_,
    "xori": operator.xor,
    "shli": operator.lshift,
    "negf": operator.neg,
    "absf": abs,
    "fptosi": int,
    "divf": np.divide,
    "sqrt": np.sqrt,
    "maximumf": np.maximum,
    "minimumf": np.minimum,
    "maxnumf": np.fmax,
    "minnumf": np.fmin,
}
_VECTOR = {
    **dict.fromkeys(("load", "store", "copy", "vbrc", "vcast"), _same),
    "vadd": torch.add,
    "vsub": torch.sub,
    "vmul": torch.mul,
    "vdiv": torch.div,
    "vrec": torch.reciprocal,
    "vmax": torch.maximum,
    "vmin": torch.minimum,
    "vexp": torch.exp,
    "vln": torch.log,
    "vsqrt": torch.sqrt,
    "vrsqrt": torch.rsqrt,
    "vabs": torch.abs,
    "vand": operator.and_,
    "vor": operator.or_,
    "vxor": operator.xor,
    "vnot": operator.invert,
    "vshl": operator.lshift,
    "vshr": operator.rshift,
    "vsel": lambda condition, a, b: torch.where(condition.bool(), a, b),
    "vcumsum": lambda values: values.cumsum(-1),
    "vinterleave": lambda *channels: torch.stack(channels, dim=-1).flatten(-2),
}
_REDUCTIONS = {"max": torch.amax, "min": torch.amin, "sum": torch.sum}


def constant(text: str) -> int | float:
    literal, _, kind = text.partition(" : ")
    if not kind:
        return literal == "true"
    if "f" not in kind:
        return int(literal)
    if not literal.startswith("0x"):
        return float(literal)
    bits = bytes.fromhex(literal[2:].ljust(8 if kind == "bf16" else 0, "0"))
    return struct.unpack(">e" if kind == "f16" else ">f", bits)[0]


def _bits(kind: str) -> int:
    return 64 if kind == "index" else int(kind[1:])


def _wrapping(kind: str) -> Callable:
    if kind == "f32":
        return lambda value: float(np.float32(value))
    if "f" in kind:
        return lambda value: torch.tensor(value, dtype=DTYPES[kind]).item()
    if kind == "i1":
        return lambda value: bool(value & 1)
    half = 2 ** (_bits(kind) - 1)
    return lambda value: (value + half) % (2 * half) - half


def scalar(name: str, text: str) -> Callable:
    """An operation of `arith` or `math`, as a function of Python's numbers."""
    if name == "select":
        return lambda condition, a, b: a if condition else b
    kinds = re.findall(r"\w+", text.rpartition(" : ")[2])
    source, result = kinds[0], kinds[-1]
    if name == "bitcast":
        return lambda value: torch.tensor(value, dtype=DTYPES[source]).view(DTYPES[result]).item()
    predicate = text.partition(",")[0]
    if name == "cmpf":
        order, is_unordered = _ORDERS[predicate[1:]], predicate.startswith("u")
        return lambda a, b: is_unordered if math.isnan(a) or math.isnan(b) else order(a, b)
    if name in ("index_cast", "extsi") and result in ("index", "i64"):
        return _same
    if name == "cmpi":
        rule, wrap = _ORDERS[predicate[-2:]], _same
    else:
        rule, wrap = _SCALAR[name], _wrapping(result)
    if name.endswith("ui") or name == "uitofp" or predicate.startswith("u"):
        modulus = 2 ** _bits(source)
        return lambda *operands: wrap(rule(*[value % modulus for value in operands]))
    if name == "cmpi":
        return rule
    return lambda *operands: wrap(rule(*operands))


def _shift_unsigned(values: Tensor, bits: Tensor) -> Tensor:
    kept = 8 * values.element_size() - int(bits)
    return (values >> bits) & ((1 << kept) - 1) if bits else values


def vector(name: str, text: str) -> Callable:
    """An operation of `hivm.hir`, as a function of its inputs. It may give a tuple of results."""
    if name == "vcmp":
        mode = re.search(r"compare_mode = <(\w+)>", text)
        return _ORDERS[mode[1] if mode else "eq"]
    if name == "vreduce":
        kind, axis = re.search(r"<(\w+)>.*reduce_dims = \[(\d)\]", text).groups()
        reduce = torch.max if kind.startswith("max_with_index") else _REDUCTIONS[kind]
        return lambda values: reduce(values, int(axis), keepdim=True)
    if name == "vshr" and "is_signed : false" in text:
        return _shift_unsigned
    if name == "vcast" and re.search(r"f\d+[,>].* outs\(.*xi(8|16|32|64)[,>]", text):
        return torch.trunc if "<trunc>" in text else torch.round
    if name == "vdeinterleave":
        channels = re.search(r"channel_num = (\d+)", text)
        step = int(channels[1]) if channels else 2
        if f"strided<[{step}]" in text.partition("outs(")[0]:
            return _same  # The input's stride already skips the other channels.
        first = int(re.search(r"CHANNEL_(\d)", text)[1])
        return lambda values: values[..., first::step]
    if name == "custom":  # A function of the vendor's library, such as "log1p_fp32".
        return getattr(torch, re.search(r'symbol = "([^_]+)', text)[1])
    return _VECTOR[name]
