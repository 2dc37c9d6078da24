"""Ways to run one of vLLM's kernels differently without copying it."""

import ast
import hashlib
import inspect
from collections.abc import Callable
from typing import Any

import triton

# Triton takes the number of programs on each axis, or a function of the kernel's arguments.
Grid = tuple[int, ...] | Callable[[dict[str, Any]], tuple[int, ...]]


class Retiled:
    """Launch a kernel with our values for constants that its caller passes by keyword.

    vLLM's `override_kernel_heuristics` reaches only kernels that declare heuristics.
    """

    def __init__(
        self, kernel: triton.JITFunction, grid: Grid | None = None, **constants: int | bool
    ) -> None:
        self._kernel = kernel
        self._grid = grid
        self._constants = constants
        self.arg_names = kernel.arg_names

    def __getitem__(self, grid: Grid) -> Callable[..., object]:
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
            return self._first_maximum(ast.unparse(node.args[0]), with_value=function == "tl.max")
        return node

    def _first_maximum(self, values: str, with_value: bool) -> ast.expr:
        """Folding programs onto cores has corrupted reductions that carry an index.

        NaN is not below the maximum, so some lane always qualifies, and before any -inf padding.
        """
        peak = f"tl.max({values}, axis=0)"
        size = f"{values}.shape[0]"
        lane = f"tl.min(tl.where({values} < {peak}, {size}, tl.arange(0, {size})), axis=0)"
        source = f"({peak}, {lane})" if with_value else lane
        return ast.parse(source, mode="eval").body
