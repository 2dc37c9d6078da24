"""Exact lengths on the host, where fused attention needs them.

Under speculation vLLM knows only upper bounds there, because the device decides how many
drafts are rejected. An upper bound would attend to rejected tokens: fluent, wrong text.
"""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

import torch
from vllm.v1.attention.backend import CommonAttentionMetadata

if TYPE_CHECKING:
    from vllm.v1.worker.utils import AttentionGroup

Builder = TypeVar("Builder")

# Returns cumulative query lengths and KV lengths. It may wait for a copy, so it is called as
# late as possible: after the graph that needs the lengths has been launched.
Lengths = Callable[[], tuple[list[int], list[int]]]
LengthSource = Callable[[CommonAttentionMetadata], Lengths]
# Returns the current step's lengths in a draft's nth pass, for a batch of that metadata's shape.
DraftPassLengths = Callable[[CommonAttentionMetadata, int], tuple[list[int], list[int]]]


class Once:
    """Like functools.cache, which is too slow to set up in every step."""

    def __init__(self, compute: Lengths) -> None:
        self._compute = compute
        self._result: tuple[list[int], list[int]] | None = None

    def __call__(self) -> tuple[list[int], list[int]]:
        if self._result is None:
            self._result = self._compute()
        return self._result


@functools.cache
def _copy_stream() -> torch.Stream:
    return torch.npu.Stream()


def start_read(*tensors: torch.Tensor) -> Callable[[], list[list[int]]]:
    """Copies on a side stream. Waiting on the compute stream behind a graph would hang."""
    stream = _copy_stream()
    stream.wait_stream(torch.accelerator.current_stream())
    with stream:
        copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
    copied = stream.record_event()

    def finish() -> list[list[int]]:
        copied.synchronize()
        return [copy.tolist() for copy in copies]

    return finish


def query_ends(common: CommonAttentionMetadata) -> list[int]:
    return common.query_start_loc_cpu.tolist()[1:]


def from_host(common: CommonAttentionMetadata) -> Lengths:
    """Exact without speculation, and good enough for a dummy batch."""
    bounds = common.seq_lens_cpu_upper_bound
    kv_lens = common.query_start_loc_cpu.diff() if bounds is None else bounds
    lengths = query_ends(common), kv_lens.tolist()
    return lambda: lengths


def from_device(common: CommonAttentionMetadata) -> Lengths:
    """Right for any method, at the price of a read."""
    finish = start_read(common.query_start_loc, common.seq_lens)

    def lengths() -> tuple[list[int], list[int]]:
        starts, kv_lens = finish()
        return starts[1:], kv_lens

    return Once(lengths)


class _OncePerPass:
    """Shares one source's answer among a model's cache groups."""

    def __init__(self, source: LengthSource) -> None:
        self._source = source
        self._step: torch.Tensor | None = None

    def __call__(self, common: CommonAttentionMetadata) -> Lengths:
        # vLLM makes this tensor anew for each forward pass, and gives it to every group.
        if common.query_start_loc_cpu is not self._step:
            self._lengths = self._source(common)
            self._step = common.query_start_loc_cpu
        return self._lengths


class NeedsHostLengths:
    """For the metadata builder of any backend that takes its lengths as host lists."""

    # Right for any batch. The runner replaces it with a cheaper source where it has one.
    length_source: LengthSource = staticmethod(from_device)
    # For our own drafts, whose passes may share one metadata. The runner sets it.
    draft_pass_lengths: DraftPassLengths
    supports_draft_decode_metadata_update: bool


def builders_of(attn_groups: "list[list[AttentionGroup]]", kind: type[Builder]) -> list[Builder]:
    return [
        builder
        for groups in attn_groups
        for group in groups
        for builder in group.metadata_builders
        if isinstance(builder, kind)
    ]


def read_lengths_from(source: LengthSource, attn_groups: "list[list[AttentionGroup]]") -> bool:
    """Returns whether any of the groups needs host lengths at all."""
    shared_source = _OncePerPass(source)
    builders = builders_of(attn_groups, NeedsHostLengths)
    for builder in builders:
        builder.length_source = shared_source
    return bool(builders)
