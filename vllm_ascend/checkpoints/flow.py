"""Where a checkpoint's tensors end up while a model loads them.

A model's own report cannot say: it names a fused layer for any one shard, and is silent about
what it drops. So this follows the memory, through whatever the loaders do to it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.utils._python_dispatch import TorchDispatchMode

Region = tuple[int, torch.Size, tuple[int, ...]]  # A storage offset, a shape and strides.


@dataclass
class Contents:
    sources: set[str] = field(default_factory=set)  # Names in the checkpoint.
    # Each region has its number of elements and their sources. One written twice counts once.
    writes: dict[Region, tuple[int, set[str]]] = field(default_factory=dict)


class Flow(TorchDispatchMode):
    """Holds no tensor, so that each is freed when it would have been."""

    def __init__(self) -> None:
        super().__init__()
        self._storages: WeakKeyDictionary[torch.UntypedStorage, Contents] = WeakKeyDictionary()

    def contents(self, tensor: torch.Tensor) -> Contents:
        return self._storages.setdefault(tensor.untyped_storage(), Contents())

    def __torch_dispatch__(
        self,
        func: torch._ops.OpOverload,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if not isinstance(result, torch.Tensor):
            return result
        # In inference mode, a `reshape` that copies arrives whole and calls itself a view.
        if func.is_view and result.untyped_storage() is args[0].untyped_storage():
            return result

        in_place = func._schema.is_mutable
        inputs = args[1:] if in_place else args
        sources: set[str] = set()
        for arg in inputs:
            for operand in arg if isinstance(arg, list) else [arg]:
                if torch.is_tensor(operand):
                    sources |= self.contents(operand).sources

        contents = self.contents(result)
        contents.sources |= sources
        if in_place:
            region = result.storage_offset(), result.shape, result.stride()
            contents.writes[region] = result.numel(), sources
        return result
