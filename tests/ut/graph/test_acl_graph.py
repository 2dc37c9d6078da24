from functools import partial

import pytest
import torch

from vllm_ascend.graph.acl_graph import AclGraph, capture


def add_task(graph, operator, arguments):
    def update(stream, handle, event, **arguments):
        torch.npu.graph_task_update_begin(stream, handle)
        operator(**arguments)
        torch.npu.graph_task_update_end(stream)
        event.record(stream)

    graph.add_task(partial(operator), update, arguments)


@pytest.mark.software_npu
def test_a_hundred_replays_stay_in_order_without_a_wait():
    from vllm_ascend.sim import trace

    x, total, value = torch.zeros(1, device="npu"), torch.zeros(1, device="npu"), {"value": 0}
    graph = AclGraph()
    with capture(graph):
        add_task(graph, x.fill_, lambda: value)
        total += x
    with trace.record() as events:
        for value["value"] in range(100):  # noqa: B020
            graph.replay()
    assert not [event for event in events if event.kind == "wait"]
    assert total.item() == sum(range(100))


@pytest.mark.parametrize("fails", ["arguments", "launch"])
@pytest.mark.parametrize("task", range(3))
def test_an_interrupted_replay_does_not_block_the_device(fails, task):
    x, interrupted = torch.zeros(1, device="npu"), None

    def interrupt(*place):
        if place == interrupted:
            raise SystemExit

    def launch(index, value):
        interrupt("launch", index)
        x.fill_(value)

    graph, value = AclGraph(), 1
    with capture(graph):
        for i in range(3):
            add_task(
                graph, launch, lambda i=i: interrupt("arguments", i) or dict(index=i, value=value)
            )
    interrupted = fails, task
    with pytest.raises(SystemExit):
        graph.replay()
    torch.npu.synchronize()
    assert x.item() == 1


@pytest.mark.software_npu
def test_running_out_of_streams_comes_with_advice(monkeypatch):
    monkeypatch.setenv("VLLM_ASCEND_DRIVER_VERSION", "24.1.rc3")
    graphs = []
    with pytest.raises(RuntimeError, match="out of streams.*FULL_DECODE_ONLY"):
        for _ in range(2000):
            graphs.append(AclGraph())
            with capture(graphs[-1]):
                pass
    graphs.clear()
    assert AclGraph.capturing is None
