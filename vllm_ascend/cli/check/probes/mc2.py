"""MC2's dispatch and combine between the first two devices, around each format's experts."""

import torch
from torch import Tensor

from vllm_ascend.cli.check.probes.base import Pairs, captured, npu, probe
from vllm_ascend.cli.check.probes.collectives import on_two_devices
from vllm_ascend.cli.check.probes.experts import (
    NUM_EXPERTS,
    Experts,
    Int8Experts,
    W4A8Experts,
    W4A16Experts,
)
from vllm_ascend.distributed.mc2 import Mc2Group, new_group
from vllm_ascend.ops.moe.dispatch import Mc2Dispatcher

BUFFER_MIB = 256  # Not HCCL's default, since the engine too sizes this communicator alone.


def through_experts(kind: type[Experts], group: Mc2Group) -> Pairs:
    """Eagerly, and then in a graph in which each rank in turn is idle."""
    torch.manual_seed(0)  # Every rank draws every rank's weights and rows.
    num_local = NUM_EXPERTS // group.size
    parts = [kind(local=num_local, hidden=2048, width=128) for _ in range(group.size)]
    own = parts[group.rank]

    def inputs() -> tuple[Tensor, ...]:
        return [own.inputs() for _ in range(group.size)][group.rank]

    def run(x: Tensor, logits: Tensor, is_padding: Tensor) -> Tensor:
        routes = own.gating.route(logits, is_padding=None)
        dispatcher = Mc2Dispatcher(group, NUM_EXPERTS, ~is_padding, is_padding)
        quantize = kind.method.takes_int8_rows
        rows, scales, group_list, handle = dispatcher.dispatch(x, routes, quantize)
        rows = kind.method.compute(own.layer, rows, scales, group_list, x.dtype)
        return dispatcher.combine(rows, routes, group_list, handle)

    def expected(x: Tensor, logits: Tensor, is_padding: Tensor) -> Tensor:
        # A part's reference takes its experts to be the first.
        shares = [
            part.reference(x, logits.roll(-rank * num_local, dims=1), is_padding)
            for rank, part in enumerate(parts)
        ]
        return torch.stack(shares).sum(dim=0)

    first = inputs()
    buffers = [npu(values) for values in first]
    yield run(*buffers), expected(*first)
    graph, result = captured(lambda: run(*buffers))
    for idle_rank in (0, 1, None):
        x, logits, is_padding = inputs()
        if group.rank == idle_rank:
            is_padding.fill_(True)
        for buffer, values in zip(buffers, (x, logits, is_padding), strict=True):
            buffer.copy_(values)
        graph.replay()
        yield result, expected(x, logits, is_padding)
    torch.npu.synchronize()
    graph.reset()


def exchange(rank: int, size: int) -> Pairs:
    device_group = new_group([list(range(size))], BUFFER_MIB)
    group = Mc2Group.of(device_group)
    for kind in (Experts, Int8Experts, W4A8Experts, W4A16Experts):
        yield from through_experts(kind, group)


@probe("MC2: experts of each format on two devices, eager and in a graph")
def two_devices() -> Pairs:
    yield from on_two_devices(exchange)
