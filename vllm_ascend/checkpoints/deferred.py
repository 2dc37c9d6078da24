"""A tensor whose values are converted only when they are copied.

vLLM's loaders already know what a rank keeps: they pass over other ranks' experts and layers, and
narrow the rest to its slice. So they are given this in place of a converted matrix. It follows
their views without reading anything, and converts just the part that they finally copy.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_map_only

from vllm_ascend.checkpoints.minifloats import ScaledMatrix

aten = torch.ops.aten
# These keep a range of each axis, with or without a step, and at most drop, add or reorder axes.
BOX_VIEWS = {
    aten.alias,
    aten.chunk,
    aten.detach,
    aten.mT,
    aten.narrow,
    aten.select,
    aten.slice,
    aten.split,
    aten.split_with_sizes,
    aten.t,
    aten.transpose,
    aten.unbind,
    aten.unsqueeze,
}
# The weights that are converted at once: enough to share among a worker's threads, yet few enough
# for malloc to reuse their memory. A whole matrix would be mapped and faulted in anew each time.
PIECE_SIZE = 1 << 21


def pieces(matrix: Tensor) -> Iterator[slice]:
    """Ranges of its first axis, each of about PIECE_SIZE elements."""
    step = max(1, PIECE_SIZE // max(1, math.prod(matrix.shape[1:])))
    return (slice(start, start + step) for start in range(0, len(matrix), step))


class DeferredWeight(Tensor):
    """To its user it is an fp32 tensor on the host, which must not be written to."""

    _saved: ScaledMatrix
    _view: Tensor  # The same view of a whole matrix on the meta device.

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls: type[Tensor], saved: ScaledMatrix, view: Tensor | None = None) -> Any:
        if view is None:
            view = torch.empty(saved.shape, dtype=torch.float32, device="meta")
        weight: Any = Tensor._make_wrapper_subclass(
            cls,
            view.shape,
            strides=view.stride(),
            storage_offset=view.storage_offset(),
            dtype=view.dtype,
            device=torch.device("cpu"),
        )
        weight._saved = saved
        weight._view = view
        return weight

    @classmethod
    def __torch_dispatch__(
        cls,
        func: torch._ops.OpOverload,
        types: Sequence[type],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        first = args[0]
        is_strided = func is aten.slice.Tensor and args[4:] not in ((), (1,))
        skips_columns = is_strided and first.stride(args[1]) == 1
        if func.overloadpacket in BOX_VIEWS and not skips_columns:
            views = func(first._view, *args[1:], **kwargs)
            result = tree_map_only(Tensor, lambda view: cls(first._saved, view), views)
            return return_and_correct_aliasing(func, args, kwargs, result)
        if func._schema.is_mutable and isinstance(first, cls):
            raise RuntimeError(f"{func} would write into a weight that is yet to be converted.")
        if func is aten.copy_.default and first.shape == args[1].shape and first.ndim > 0:
            return args[1]._copy_to(first)
        if func is aten.clone.default:
            return first._read(first._view).contiguous()
        args, kwargs = tree_map_only(cls, lambda weight: weight._read(weight._view), (args, kwargs))
        return func(*args, **kwargs)

    def _copy_to(self, destination: Tensor) -> Tensor:
        if not destination.is_meta:  # A layerwise reload first rehearses on the meta device.
            for rows in pieces(destination):
                destination[rows].copy_(self._read(self._view[rows]).to(destination.dtype))
        return destination

    def _read(self, view: Tensor) -> Tensor:
        """Finds the range of each saved axis from the view's offset and strides."""
        if view.numel() == 0:
            return torch.empty(view.shape, dtype=view.dtype, device="cpu")
        shape = self._saved.shape
        strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        # Two axes have one stride if the later has a length of 1, and then the earlier is meant.
        lengths = {}
        steps = {}
        for length, view_stride in zip(view.shape, view.stride(), strict=True):
            if length > 1:
                axis = next(axis for axis, stride in enumerate(strides) if stride <= view_stride)
                lengths[axis] = length
                steps[axis] = view_stride // strides[axis]
        box = []
        for axis, (size, stride) in enumerate(zip(shape, strides, strict=True)):
            start = int(view.storage_offset()) // stride % size
            step = steps.get(axis, 1)
            box.append(slice(start, start + (lengths.get(axis, 1) - 1) * step + 1, step))
        order = [*lengths, *(axis for axis in range(len(shape)) if axis not in lengths)]
        return self._saved.read(tuple(box)).permute(order).view(view.shape)
