"""Ways to run one of vLLM's kernels differently without copying it."""

import ast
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
    """A kernel without the spellings that Huawei's compiler is known to get wrong."""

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
    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        function = ast.unparse(node.func)
        keywords = {keyword.arg for keyword in node.keywords}
        if function == "tl.argmax" or (function == "tl.max" and "return_indices" in keywords):
            return self._first_maximum(ast.unparse(node.args[0]), function == "tl.max")
        return node

    def _first_maximum(self, values: str, with_value: bool) -> ast.expr:
        """Folding programs onto cores has corrupted reductions that carry an index.

        NaN is not below the maximum, so some lane always qualifies, and before any -inf padding.
        """
        peak, size = f"tl.max({values}, axis=0)", f"{values}.shape[0]"
        lane = f"tl.min(tl.where({values} < {peak}, {size}, tl.arange(0, {size})), axis=0)"
        return self._expression(f"({peak}, {lane})" if with_value else lane)

    @staticmethod
    def _expression(source: str) -> ast.expr:
        return ast.parse(source, mode="eval").body
