import gc

import pytest
import torch


def captured(function, pool=None):
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph, pool):
        result = function()
    return graph, result


def test_capture_runs_nothing_and_replay_rereads_device_memory():
    x = torch.ones(3, device="npu")
    graph, y = captured(lambda: x * 2)
    assert y.isnan().all()
    x.fill_(4)
    graph.replay()
    assert y.tolist() == [8, 8, 8]


def test_host_arguments_are_frozen():
    x = torch.ones(1, device="npu")
    factor = torch.tensor(2.0)
    graph, y = captured(lambda: x * factor)
    factor.fill_(5)
    graph.replay()
    assert y.item() == 2


@pytest.mark.parametrize(
    "action",
    [
        lambda x: x.sum().item(),
        lambda x: x.tolist(),
        lambda x: x.nonzero(),
        lambda x: x[x > 0],
        lambda x: x[[0, 1]],
        lambda x: x.copy_(torch.ones(3)),
        lambda x: x.copy_(torch.ones(3), non_blocking=True),
        lambda x: torch.npu.synchronize(),
        lambda x: torch.npu.current_stream().synchronize(),
        lambda x: torch.npu.current_stream().query(),
        lambda x: torch.npu.Stream().wait_stream(torch.npu.current_stream()),
    ],
)
def test_what_is_illegal_in_a_capture(action):
    x = torch.ones(3, device="npu")
    with pytest.raises(RuntimeError, match="107030|107027"):
        captured(lambda: action(x))


def test_where_and_when_a_capture_may_begin(monkeypatch):
    with pytest.raises(RuntimeError, match="non-default stream"):
        torch.npu.NPUGraph().capture_begin()
    graph, _ = captured(lambda: None)
    with pytest.raises(RuntimeError, match="reset it first"), torch.npu.graph(graph):
        pass
    monkeypatch.setenv("TASK_QUEUE_ENABLE", "2")
    with pytest.raises(RuntimeError, match="TASK_QUEUE_ENABLE"):
        captured(lambda: None)


def test_graphs_of_one_pool_share_memory_and_give_it_back():
    gc.collect()
    x = torch.ones(1 << 16, device="npu")
    pool = torch.npu.graph_pool_handle()
    free = torch.npu.mem_get_info()[0]
    graphs = [captured(lambda: x.copy_(x * 2), pool)[0] for _ in range(5)]
    assert free - torch.npu.mem_get_info()[0] == x.nbytes
    graphs.clear()
    assert torch.npu.mem_get_info()[0] == free


def test_a_graph_does_not_keep_its_inputs_alive():
    inputs = [torch.ones(3, device="npu")]
    graph, _ = captured(lambda: inputs[0] * 2)
    inputs.clear()
    with pytest.raises(RuntimeError, match="freed"):
        graph.replay()


def test_streams_run_out(monkeypatch):
    monkeypatch.setenv("VLLM_ASCEND_DRIVER_VERSION", "25.5.0")
    graphs = []
    with pytest.raises(RuntimeError, match="207008"):
        for _ in range(1985):
            graphs.append(captured(lambda: None)[0])
    assert len(graphs) > 1900
    monkeypatch.setenv("VLLM_ASCEND_DRIVER_VERSION", "25.5.1")
    captured(lambda: None)
    graphs.clear()


class Updatable:
    """A graph whose one task fills a tensor with a host value."""

    def __init__(self):
        self.x = torch.zeros(1, device="npu")
        self.event = torch.npu.ExternalEvent()
        self.capture_stream = torch.npu.Stream()
        self.side = torch.npu.Stream()
        self.graph = torch.npu.NPUGraph()
        with torch.npu.graph(self.graph, stream=self.capture_stream):
            self.event.wait()
            self.event.reset()
            torch.npu.graph_task_group_begin(self.capture_stream)
            self.x.fill_(0)
            self.handle = torch.npu.graph_task_group_end(self.capture_stream)

    def follow_compute(self):
        self.side.wait_stream(torch.npu.current_stream())

    def update(self, work, stream=None):
        stream = stream or self.side
        with torch.npu.stream(stream):
            torch.npu.graph_task_update_begin(stream, self.handle)
            work(self.x)
            torch.npu.graph_task_update_end(stream)
            self.event.record(stream)


def test_an_update_may_come_before_or_after_its_replay():
    task = Updatable()
    task.update(lambda x: x.fill_(1))
    task.graph.replay()
    first = task.x.clone()
    task.follow_compute()
    task.graph.replay()
    second = task.x.clone()  # Queued behind the stalled graph.
    task.update(lambda x: x.fill_(2))
    assert (first.item(), second.item()) == (1, 2)


def test_waiting_between_a_replay_and_its_update_would_hang():
    task = Updatable()
    task.graph.replay()
    with pytest.raises(RuntimeError, match="would hang"):
        torch.npu.current_stream().synchronize()
    task.update(lambda x: x.fill_(3))
    assert task.x.item() == 3


def test_an_update_stream_that_waits_for_the_stalled_replay_would_hang():
    task = Updatable()
    task.graph.replay()
    task.follow_compute()
    task.update(lambda x: x.fill_(3))
    with pytest.raises(RuntimeError, match="would hang"):
        torch.npu.synchronize()
    task.event.record(torch.npu.Stream())


def test_an_update_may_not_overtake_the_previous_replay():
    task = Updatable()
    task.update(lambda x: x.fill_(1))
    task.graph.replay()
    with pytest.raises(RuntimeError, match="overtake"):
        task.update(lambda x: x.fill_(2))


def test_an_update_repeats_the_task_on_another_stream():
    task = Updatable()
    with pytest.raises(RuntimeError, match="stream that captured"):
        task.update(lambda x: x.fill_(1), task.capture_stream)
    with pytest.raises(RuntimeError, match="number and type"):
        task.update(lambda x: x.add_(1))
    with pytest.raises(RuntimeError, match="107033"):
        torch.npu.graph_task_group_begin(task.side)
