"""Triton IR's element-wise operations, as C expressions.

{0}, {1} and {2} are the operands, {u0} and {u1} their unsigned readings, and {bits} their width.
"""

_INFIX = {
    **dict.fromkeys(("addi", "addf"), "+"),
    **dict.fromkeys(("subi", "subf"), "-"),
    **dict.fromkeys(("muli", "mulf"), "*"),
    **{"divf": "/", "andi": "&", "ori": "|", "xori": "^", "shli": "<<", "shrsi": ">>"},
}
_LIBM = "exp exp2 log log2 sqrt sin cos erf floor ceil tanh"

EXPRESSIONS = {
    **{f"arith.{name}": f"{{0}} {symbol} {{1}}" for name, symbol in _INFIX.items()},
    **{f"math.{name}": f"__builtin_{name}f({{0}})" for name in _LIBM.split()},
    **{f"arith.{name}": "{0}" for name in ("extf", "truncf", "trunci", "sitofp", "fptosi")},
    **{f"arith.{name}": "{u0}" for name in ("extui", "uitofp")},
    "arith.extsi": "{bits} == 1 ? -{0} : {0}",
    "arith.fptoui": "(u64){0}",
    "arith.negf": "-{0}",
    "arith.shrui": "{u0} >> {u1}",
    # Masked-off lanes may divide by zero.
    "arith.divsi": "{1} ? {0} / {1} : 0",
    "arith.divui": "{1} ? {u0} / {u1} : 0",
    "arith.remsi": "{1} ? {0} % {1} : 0",
    "arith.remui": "{1} ? {u0} % {u1} : 0",
    "arith.remf": "__builtin_fmodf({0}, {1})",
    "arith.maxsi": "{0} > {1} ? {0} : {1}",
    "arith.minsi": "{0} < {1} ? {0} : {1}",
    "arith.maxui": "{u0} > {u1} ? {0} : {1}",
    "arith.minui": "{u0} < {u1} ? {0} : {1}",
    "arith.maxnumf": "{0} > {1} || {1} != {1} ? {0} : {1}",
    "arith.minnumf": "{0} < {1} || {1} != {1} ? {0} : {1}",
    "arith.maximumf": "{0} > {1} || {0} != {0} ? {0} : {1}",
    "arith.minimumf": "{0} < {1} || {0} != {0} ? {0} : {1}",
    "arith.select": "{0} ? {1} : {2}",
    "math.absf": "__builtin_fabsf({0})",
    "math.absi": "{0} < 0 ? -{0} : {0}",
    "math.fma": "__builtin_fmaf({0}, {1}, {2})",
    "math.rsqrt": "1 / __builtin_sqrtf({0})",
    "tt.clampf": "__builtin_fminf(__builtin_fmaxf({0}, {1}), {2})",
    "tt.fp_to_fp": "{0}",
    "tt.int_to_ptr": "{0}",
    "tt.ptr_to_int": "{0}",
    "tt.mulhiui": "(unsigned __int128){u0} * {u1} >> {bits}",
    "tt.precise_divf": "{0} / {1}",
    "tt.precise_sqrt": "__builtin_sqrtf({0})",
}

_ORDERS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_OPPOSITES = {"lt": ">=", "le": ">", "gt": "<=", "ge": "<"}

COMPARISONS = {
    "arith.cmpi": {
        "eq": "{0} == {1}",
        "ne": "{0} != {1}",
        **{f"s{name}": f"{{0}} {symbol} {{1}}" for name, symbol in _ORDERS.items()},
        **{f"u{name}": f"{{u0}} {symbol} {{u1}}" for name, symbol in _ORDERS.items()},
    },
    "arith.cmpf": {
        "oeq": "{0} == {1}",
        "une": "{0} != {1}",
        "one": "({0} < {1} || {0} > {1})",
        **{f"o{name}": f"{{0}} {symbol} {{1}}" for name, symbol in _ORDERS.items()},
        **{f"u{name}": f"!({{0}} {symbol} {{1}})" for name, symbol in _OPPOSITES.items()},
    },
}

ATOMICS = {
    **{name: EXPRESSIONS[f"arith.{name}i"] for name in ("add", "and", "or", "xor")},
    "fadd": EXPRESSIONS["arith.addf"],
    "max": EXPRESSIONS["arith.maxsi"],
    "min": EXPRESSIONS["arith.minsi"],
    "umax": EXPRESSIONS["arith.maxui"],
    "umin": EXPRESSIONS["arith.minui"],
    "exch": "{1}",
}


def expand(template: str, width: int, operands: list[str]) -> str:
    unsigned = {f"u{index}": f"(u{width}){text}" for index, text in enumerate(operands)}
    return template.format(*operands, bits=width, **unsigned)
