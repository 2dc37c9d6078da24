"""Where a checkpoint's tensors end up while a model loads them.

A model's own report cannot say: it names a fused layer for any one shard, and is silent about
what it drops. So this follows the memory, through whatever the loaders do to it.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.utils._python_dispatch import TorchDispatchMode


@dataclass
class Contents:
    sources: set[str] = field(default_factory=set)  # Names in the checkpoint.
    # By region, so that one written twice counts once: its elements, and their sources.
    writes: dict[tuple[Any, ...], tuple[int, set[str]]] = field(default_factory=dict)


class Flow(TorchDispatchMode):
    """Holds no tensor, so that each is freed when it would have been."""

    def __init__(self) -> None:
        super().__init__()
        self._storages: WeakKeyDictionary[torch.UntypedStorage, Contents] = WeakKeyDictionary()

    def contents(self, tensor: torch.Tensor) -> Contents:
        return self._storages.setdefault(tensor.untyped_storage(), Contents())

    def __torch_dispatch__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        operator: Any = func
        if not isinstance(result, torch.Tensor):
            return result
        # In inference mode, a `reshape` that copies arrives whole and calls itself a view.
        if operator.is_view and result.untyped_storage() is args[0].untyped_storage():
            return result
        in_place = operator._schema.is_mutable
        operands = (t for arg in args[in_place:] for t in (arg if isinstance(arg, list) else [arg]))
        sources = {
            name for t in operands if torch.is_tensor(t) for name in self.contents(t).sources
        }
        contents = self.contents(result)
        contents.sources |= sources
        if in_place:
            region = result.storage_offset(), result.shape, result.stride()
            contents.writes[region] = result.numel(), sources
        return result
