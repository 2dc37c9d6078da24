"""Ways to run one of vLLM's kernels differently without copying it."""

import ast
import functools
import hashlib
import inspect
from collections.abc import Callable
from typing import Any

import triton


class Retiled:
    """Launch a kernel with our values for constants that its caller passes by keyword.

    vLLM's `override_kernel_heuristics` reaches only kernels that declare heuristics.
    """

    def __init__(self, kernel: Any, grid: Callable | None = None, **constants: Any) -> None:
        self._kernel, self._grid, self._constants = kernel, grid, constants
        self.arg_names = kernel.arg_names

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        launch = self._kernel[self._grid or grid]
        return lambda *args, **kwargs: launch(*args, **kwargs | self._constants)


class Respelled(triton.JITFunction):
    """A kernel without the spellings that Huawei's compiler rejects or is known to get wrong."""

    def __init__(self, kernel: triton.JITFunction) -> None:
        fixed = [parameter.name for parameter in kernel.params if parameter.do_not_specialize]
        super().__init__(kernel.fn, do_not_specialize=fixed)

    @property
    def cache_key(self) -> str:
        """Triton keys its binaries by the text that it was given, not by the tree."""
        recipe = super().cache_key + inspect.getsource(_Respell)
        return hashlib.sha256(recipe.encode()).hexdigest()

    def parse(self) -> ast.AST:
        return ast.fix_missing_locations(_Respell().visit(super().parse()))


class _Respell(ast.NodeTransformer):
    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        self._ranges = {ast.unparse(each): each for each in node.body if self._is_range(each)}
        return self.generic_visit(node)

    @staticmethod
    def _is_range(node: ast.stmt) -> bool:
        return isinstance(node, ast.Assign) and ast.unparse(node.value).startswith("tl.arange(")

    def visit_Assign(self, node: ast.Assign) -> ast.AST | None:
        """A branch that repeats `x = tl.arange(...)` costs every later load by x its mask."""
        repeats = self._ranges.get(ast.unparse(node), node) is not node
        return None if repeats else self.generic_visit(node)

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        """`a and b and c` becomes `(a and b) and c`."""
        operands = map(self.visit, node.values)
        return functools.reduce(lambda left, right: ast.BoolOp(node.op, [left, right]), operands)

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        function = ast.unparse(node.func)
        keywords = {keyword.arg: ast.unparse(keyword.value) for keyword in node.keywords}
        # libdevice is all stubs there. The sum is exact where it matters, for arguments near -1.
        if function == "tldevice.log1p":
            return self._expression(f"tl.log(1.0 + ({ast.unparse(node.args[0])}))")
        if function == "tl.argmax" or (function == "tl.max" and "return_indices" in keywords):
            return self._first_maximum(ast.unparse(node.args[0]), function == "tl.max")
        if function == "tl.load" and "mask" in keywords:
            node.args[0] = self._guard(node.args[0], keywords["mask"])
        # A bare True, passed as a mask, cannot be combined with a tensor by `&`.
        node.args = [
            self._expression("tl.full((), 1, tl.int1)") if ast.unparse(each) == "True" else each
            for each in node.args
        ]
        return node

    def _first_maximum(self, values: str, with_value: bool) -> ast.expr:
        """Folding programs onto cores has corrupted reductions that carry an index.

        NaN is not below the maximum, so some lane always qualifies, and before any -inf padding.
        """
        peak, size = f"tl.max({values}, axis=0)", f"{values}.shape[0]"
        lane = f"tl.min(tl.where({values} < {peak}, {size}, tl.arange(0, {size})), axis=0)"
        return self._expression(f"({peak}, {lane})" if with_value else lane)

    def _guard(self, address: ast.expr, mask: str) -> ast.expr:
        """A scalar load loses its mask, so point it at the tensor's start where that is false."""
        pointer, *terms = (f"({ast.unparse(term)})" for term in self._terms(address))
        plain, offset = ast.unparse(address), " + ".join(terms) or "0"
        guarded = f"{pointer} + tl.where({mask}, {offset}, 0)"
        return self._expression(f"{plain} if len(({plain}).shape) > 0 else {guarded}")

    def _terms(self, node: ast.expr) -> list[ast.expr]:
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
            return [*self._terms(node.left), node.right]
        return [node]

    @staticmethod
    def _expression(source: str) -> ast.expr:
        return ast.parse(source, mode="eval").body
