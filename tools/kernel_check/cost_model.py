"""Huawei's cost model. It is not calibrated against a card here, so only its ratios count.

It takes one program's Triton IR, prices each operation, and answers with the largest of its sums:
the vector unit's time, the matrix unit's, and that of the transfers. Scalar arithmetic and launches
are free.
"""

import functools
import itertools
import re
from collections import Counter

from triton._C.libtriton import ascend

from tools.kernel_check.launches import Launch

# The model prints few digits, so an operation is priced in a loop.
_REPEATS = 1000
_LOOP = """
tt.func public @priced(%tile: {tile}, %addresses: {addresses}) -> {result} {{
  %zero = arith.constant 0 : i32
  %one = arith.constant 1 : i32
  %repeats = arith.constant {repeats} : i32
  %start = arith.constant {start} : {result}
  %last = scf.for %i = %zero to %repeats step %one iter_args(%old = %start) -> ({result}) : i32 {{
    {body}
  }}
  tt.return %last : {result}
}}
"""
_YIELD = "\n scf.yield %new : {result}"
_BODIES = {
    "load": "%new = tt.load %addresses : {addresses}" + _YIELD,
    "store": "tt.store %addresses, %tile : {addresses}\n scf.yield %old : {result}",
    "vexp": "%new = math.exp %old : {tile}" + _YIELD,
    "vln": "%new = math.log %old : {tile}" + _YIELD,
    "vsqrt": "%new = math.sqrt %old : {tile}" + _YIELD,
    "vdiv": "%new = arith.divf %old, %tile : {tile}" + _YIELD,
    "vadd": "%new = arith.addf %old, %tile : {tile}" + _YIELD,
    "vreduce": """%new = "tt.reduce"(%tile) <{{axis = 0 : i32}}> ({{
      ^bb0(%a: {element}, %b: {element}):
        %sum = arith.addf %a, %b : {element}
        tt.reduce.return %sum : {element}
    }}) : ({tile}) -> {element}"""
    + _YIELD,
}
_PRICED_LIKE = {"vrec": "vdiv", "vrsqrt": "vsqrt", "custom": "vln"}
# The model asks only for an element's width.
_ELEMENTS = {2: "f16", 4: "f32", 8: "f64"}


def _microseconds(ttir: str, bindings: dict[str, int]) -> float:
    arguments = ["-allow-unregistered-dialect", "-ascend-perf-model"]
    if bindings:
        arguments.append("arg-bindings=" + ",".join(f"{k}={v}" for k, v in bindings.items()))
    report = ascend.run_costmodel_inproc(ttir, arguments)
    return float(re.search(r"Estimated Time:\s+([\d.]+) us", report)[1])


@functools.cache
def price(operation: str, elements: int, element_size: int) -> float:
    """Microseconds for one operation of the compiled code. Most cost what an addition does."""
    if not elements:
        return 0.0
    if element_size == 1:  # It has no float so narrow, and goes by bytes.
        return price(operation, -(-elements // 2), 2)
    element = _ELEMENTS[element_size]
    types = {
        "element": element,
        "tile": f"tensor<{elements}x{element}>",
        "addresses": f"tensor<{elements}x!tt.ptr<{element}>>",
    }
    if operation == "vreduce":
        types |= {"result": element, "start": "0.0"}
    else:
        types |= {"result": types["tile"], "start": "dense<1.0>"}
    body = _BODIES.get(_PRICED_LIKE.get(operation, operation), _BODIES["vadd"])
    loop = _LOOP.format(body=body.format(**types), repeats=_REPEATS, **types)
    return _microseconds(loop, {}) / _REPEATS


def as_written(launch: Launch, ttir: str, cores: int) -> float:
    """Microseconds on the busiest core, from the kernel's Triton IR, as Huawei's autotuner asks.

    The model charges for both sides of a branch and for masked lanes, and raises if a loop's length
    depends on data.
    """
    if re.search(r'%\w+:\d+ = "?tt\.reduce', ttir):
        raise ValueError("the cost model aborts on a reduction that carries an index")
    grid = [*launch.grid, 1, 1][:3]
    bindings = {f"num_programs_{axis}": size for axis, size in zip("xyz", grid, strict=True)}
    for index, name in enumerate(launch.types):
        if name in launch.sizes:
            bindings[f"arg{index}"] = int(launch.sizes[name])
    times: Counter[int] = Counter()
    for program, (z, y, x) in enumerate(itertools.product(*map(range, reversed(grid)))):
        ids = {"pid_x": x, "pid_y": y, "pid_z": z}
        times[program % cores] += _microseconds(ttir, bindings | ids)
    return max(times.values())
