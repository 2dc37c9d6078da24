import pytest
import torch

from vllm_ascend.sim import trace


def test_it_computes_what_the_cpu_does():
    x = torch.randn(9, 16)
    y = torch.randn(16, 5)

    def compute(x, y):
        values, ids = (x @ y).softmax(-1).topk(2)
        return torch.cat([values, x[ids[:, 0], :3]], dim=1).cumsum(0)

    result = compute(x.to("npu"), y.to("npu"))
    assert result.device.type == "npu"
    torch.testing.assert_close(result.cpu(), compute(x, y))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_unwritten_memory_is_nan(dtype):
    assert torch.empty(7, dtype=dtype, device="npu").isnan().all()


def test_host_and_device_tensors_do_not_mix():
    x = torch.ones(2, device="npu")
    assert (x + torch.tensor(1.0)).tolist() == [2, 2]
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(2)
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(2, device="npu:1")
    with pytest.raises(TypeError, match="npu"):
        x.numpy()


def test_fp64_and_uint64():
    with pytest.warns(UserWarning, match="fp64"):
        assert torch.ones(1, device="npu").double().dtype == torch.float32
    for dtype in (torch.float64, torch.uint64):
        x = torch.empty(2, dtype=dtype, device="npu")
        with pytest.raises(RuntimeError, match="does not compute"):
            x.index_select(0, torch.zeros(1, dtype=torch.int64, device="npu"))


def test_memory_is_counted_and_runs_out():
    free, total = torch.npu.mem_get_info()
    held = torch.empty(1 << 20, dtype=torch.uint8, device="npu")
    assert torch.npu.mem_get_info()[0] == free - held.nbytes
    with pytest.raises(torch.OutOfMemoryError, match="VLLM_ASCEND_SIM_GIB"):
        torch.empty(total, dtype=torch.uint8, device="npu")


def test_a_non_blocking_copy_is_hidden_until_an_event_behind_it_is_awaited():
    x = torch.ones(3, device="npu")
    side = torch.npu.Stream()
    earlier = side.record_event()
    with torch.npu.stream(side):
        copy = x.to("cpu", non_blocking=True)
    later = side.record_event()
    earlier.synchronize()
    torch.npu.current_stream().synchronize()
    assert copy.isnan().all()
    later.synchronize()
    assert copy.tolist() == [1, 1, 1]


def test_only_a_wait_for_unseen_work_blocks():
    x = torch.ones(3, device="npu")
    event = torch.npu.current_stream().record_event()
    with trace.record() as events:
        x += 1
        event.synchronize()
        event.synchronize()
        x.sum().item()
    assert [e.details["queued"] for e in events if e.kind == "wait"] == [1, 0]


@pytest.mark.parametrize(
    ("visible", "count"), [("2,5", 2), ("5,2", 0), ("0,1 ,2", 2), ("0,x,2", 1), ("99", 0)]
)
def test_visible_devices(monkeypatch, visible, count):
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", visible)
    assert torch.npu.device_count() == count


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_forked_after_initialisation_cannot_use_the_device():
    torch.ones(1, device="npu")
    child = torch.multiprocessing.get_context("fork").Process(target=torch.npu.set_device, args=[0])
    child.start()
    child.join()
    assert child.exitcode == 1
