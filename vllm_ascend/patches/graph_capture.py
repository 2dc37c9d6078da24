"""Captures on our own stream, under any communicator.

Cause: GroupCoordinator.graph_capture asserts a CUDA or XPU communicator, for custom all-reduce
buffers that HCCL does not have. Remove when it asks the communicator for its capture context.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from vllm.distributed.parallel_state import GraphCaptureContext, GroupCoordinator

from vllm_ascend.graph.acl_graph import capture_stream, explaining_stream_shortage

upstream = GroupCoordinator.graph_capture


@contextmanager
def _graph_capture(
    self: GroupCoordinator, graph_capture_context: GraphCaptureContext | None = None
) -> Iterator[GraphCaptureContext]:
    outer = torch.npu.current_stream()
    stream = capture_stream()
    stream.wait_stream(outer)
    with torch.npu.stream(stream), explaining_stream_shortage():
        yield graph_capture_context or GraphCaptureContext(stream)
    outer.wait_stream(stream)


def apply() -> None:
    GroupCoordinator.graph_capture = _graph_capture
