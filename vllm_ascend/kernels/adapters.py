"""Ways to run one of vLLM's kernels differently without copying it."""

import ast
import functools
from collections.abc import Callable
from typing import Any

import triton


class Retiled:
    """Launch a kernel with our values for constants that its caller passes by keyword.

    vLLM's `override_kernel_heuristics` reaches only kernels that declare heuristics.
    """

    def __init__(self, kernel: Any, grid: Callable | None = None, **constants: Any) -> None:
        self._kernel, self._grid, self._constants = kernel, grid, constants

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        launch = self._kernel[self._grid or grid]
        return lambda *args, **kwargs: launch(*args, **kwargs | self._constants)


class Respelled(triton.JITFunction):
    """A kernel with the three spellings that triton-ascend's front end rejects replaced."""

    def __init__(self, kernel: triton.JITFunction) -> None:
        fixed = [parameter.name for parameter in kernel.params if parameter.do_not_specialize]
        super().__init__(kernel.fn, do_not_specialize=fixed)

    @property
    def cache_key(self) -> str:
        return f"{super().cache_key}-respelled"

    def parse(self) -> ast.AST:
        return ast.fix_missing_locations(_Respell().visit(super().parse()))


class _Respell(ast.NodeTransformer):
    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        """`a and b and c` becomes `(a and b) and c`."""
        operands = map(self.visit, node.values)
        return functools.reduce(lambda left, right: ast.BoolOp(node.op, [left, right]), operands)

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        # libdevice is all stubs there. The sum is exact where it matters, for arguments near -1.
        if ast.unparse(node.func) == "tldevice.log1p":
            return _expression(f"tl.log(1.0 + ({ast.unparse(node.args[0])}))")
        # A bare True, passed as a mask, cannot be combined with a tensor by `&`.
        node.args = [
            _expression("tl.full((), 1, tl.int1)") if ast.unparse(argument) == "True" else argument
            for argument in node.args
        ]
        return node


def _expression(source: str) -> ast.expr:
    return ast.parse(source, mode="eval").body
