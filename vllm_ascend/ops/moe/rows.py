"""A step's rows as a layer of experts sees them: which are padding, and which are whose."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm import envs
from vllm.distributed import get_tp_group
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.utils.math_utils import cdiv

from vllm_ascend.graph.acl_graph import AclGraph

T = TypeVar("T")
Marks = Callable[[], Tensor | None]
_draft_marks: ContextVar[Marks | None] = ContextVar("draft_marks", default=None)


class Share(NamedTuple):
    """A run of rows, which may reach past the last."""

    start: int
    size: int

    def of(self, values: Tensor, filler: int = 0) -> Tensor:
        if values.dtype == torch.bool:
            return self.of(values.view(torch.int8), filler).view(torch.bool)
        present = values[self.start : self.start + self.size]
        if len(present) == self.size:
            return present
        if len(present) == 0:
            return values.new_full((self.size, *values.shape[1:]), filler)
        unchanged_axes = (0, 0) * (values.ndim - 1)
        return F.pad(present, (*unchanged_axes, 0, self.size - len(present)), value=filler)

    def put_back(self, rows: Tensor, num_rows: int) -> Tensor:
        """Undoes `of` for a matrix of `num_rows`. The rows of other shares are zero."""
        present = rows[: max(num_rows - self.start, 0)]
        if len(present) == num_rows:
            return present
        if len(present) == 0:
            return rows.new_zeros(num_rows, rows.shape[1])
        return F.pad(present, (0, 0, self.start, num_rows - self.start - len(present)))


@contextmanager
def padding_marked_by(marks: Marks) -> Iterator[None]:
    """For a draft's pass, whose padding vLLM does not mark. Only layers of experts call `marks`."""
    token = _draft_marks.set(marks)
    try:
        yield
    finally:
        _draft_marks.reset(token)


def _once_a_pass(name: str, compute: Callable[[], T]) -> T:
    """Every layer of a forward pass has the same rows."""
    shared = get_forward_context().additional_kwargs
    key = f"{__name__}.{name}"
    if key not in shared:
        shared[key] = compute()
    return shared[key]


def padding_rows(moe: FusedMoEConfig) -> Tensor | None:
    """Marks those of the layer's rows that belong to no request. They come last."""
    if moe.dp_size == 1 and AclGraph.capturing is None:
        return None  # Only a graph or another rank brings such rows.
    if not envs.VLLM_MOE_SKIP_PADDING:
        return None

    def compute() -> Tensor | None:
        draft_marks = _draft_marks.get()
        marks = draft_marks() if draft_marks else get_forward_context().is_padding
        return None if marks is None else for_the_layer(marks, moe, filler=True)

    return _once_a_pass("padding", compute)


def for_the_layer(values: Tensor, moe: FusedMoEConfig, filler: int = 0) -> Tensor:
    """Sequence parallelism splits a replica's rows among its ranks, but not their marks or ids."""
    if moe.sp_size == 1:
        return values
    descriptor = get_forward_context().batch_descriptor
    assert descriptor is not None
    if len(values) < descriptor.num_tokens:
        return values  # Some models do split them.
    size = cdiv(len(values), moe.sp_size)
    return Share(get_tp_group().rank_in_group * size, size).of(values, filler)


def rows_by_rank(moe: FusedMoEConfig, x: Tensor) -> list[int]:
    """How many rows the layer has on each rank of `dispatch_group`."""
    if moe.dp_size == 1:
        return [len(x)] * moe.sp_size
    dp_metadata = get_forward_context().dp_metadata
    assert dp_metadata is not None and dp_metadata.local_sizes is not None
    return dp_metadata.local_sizes


def mc2_share(moe: FusedMoEConfig) -> Share:
    """The layer's rows that this rank would dispatch. Its size is the same on every rank.

    MC2 takes a mask only if the ranks have equal rows, which vLLM sees to only in graphs.
    """

    def compute() -> Share:
        dp_metadata = get_forward_context().dp_metadata
        assert dp_metadata is not None
        tp_group = get_tp_group()
        size = cdiv(int(dp_metadata.num_tokens_across_dp_cpu.max()), tp_group.world_size)
        is_already_split = moe.sp_size > 1
        return Share(0 if is_already_split else tp_group.rank_in_group * size, size)

    return _once_a_pass("share", compute)


def mc2_masks(moe: FusedMoEConfig, x: Tensor) -> tuple[Tensor, Tensor]:
    """Which rows of this rank's share of `x` are real, and which are not."""

    def compute() -> tuple[Tensor, Tensor]:
        is_padding = padding_rows(moe)
        if is_padding is None:
            is_padding = x.new_zeros(len(x), dtype=torch.bool)
        is_padding = mc2_share(moe).of(is_padding, filler=True)
        return ~is_padding, is_padding

    return _once_a_pass("masks", compute)
