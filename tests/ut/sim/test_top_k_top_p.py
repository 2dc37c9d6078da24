import pytest
import torch
import torch_npu
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch

from vllm_ascend.cli.check import probes
from vllm_ascend.kernels.runner import overrides
from vllm_ascend.sim.ops import sampling

INF = torch.inf


def filtered(logits, p=None, k=None):
    if p is not None:
        p = torch.tensor(p).to("npu")
    if k is not None:
        k = torch.tensor(k).int().to("npu")
    return torch_npu.npu_top_k_top_p(torch.as_tensor(logits).to("npu"), p, k).cpu()


@pytest.mark.parametrize("k", [None, [1, 7, 2000, 3000]])
@pytest.mark.parametrize("p", [None, [0.9, 1.0, 0.3, 1e-6]])
def test_it_filters_as_vllm_does(p, k):
    logits = torch.randn(4, 3000, generator=torch.Generator().manual_seed(0)) * 3
    if p or k:
        expected = apply_top_k_top_p_pytorch(
            logits.clone(), k=torch.tensor(k) if k else None, p=torch.tensor(p) if p else None
        )
        assert filtered(logits, p, k).equal(expected)
    else:
        with pytest.raises(RuntimeError, match="p or k is given"):
            filtered(logits)


@pytest.mark.parametrize(
    ("row", "p", "k", "expected"),
    [
        ([1.0, 2, 3], None, 0, [1, 2, 3]),
        ([1.0, 2, 3], None, 9, [1, 2, 3]),
        ([2.0, 1, 2, 2], None, 2, [2, -INF, 2, 2]),
        ([2.0, 2, 2, 2], 0.4, None, [-INF, -INF, 2, 2]),
        ([0.0, -200, -5], 1.0, None, [0, -INF, -5]),
        ([-INF, -INF], 0.5, 1, [-INF, -INF]),
        ([1.0, INF, 0], 0.1, 2, [1, INF, -INF]),
        ([-INF, 1, -INF, 2], 1.0, 3, [-INF, 1, -INF, 2]),
    ],
)
def test_the_edges_of_the_vendors_kernel(row, p, k, expected):
    result = filtered([row], p=None if p is None else [p], k=None if k is None else [k])
    assert result.tolist() == [expected]


@pytest.mark.parametrize(
    ("rule", "limit"),
    [
        ("k is int32", dict(k=torch.ones(2, dtype=torch.int64))),
        ("p has the logits' dtype", dict(p=torch.ones(2, dtype=torch.bfloat16))),
        ("one value for each row", dict(p=torch.ones(3))),
    ],
)
def test_it_rejects_what_aclnn_rejects(rule, limit):
    with pytest.raises(RuntimeError, match=rule):
        torch_npu.npu_top_k_top_p(
            torch.ones(2, 8).to("npu"), **{n: t.to("npu") for n, t in limit.items()}
        )


def test_the_sort_takes_device_memory_for_the_length_of_the_call():
    logits = torch.randn(8, 4096).to("npu")
    p = torch.ones(8).to("npu")
    before = torch.npu.memory_allocated()
    torch.npu.reset_peak_memory_stats()
    result = torch_npu.npu_top_k_top_p(logits, p)
    assert torch.npu.max_memory_allocated() - before == pytest.approx(3 * logits.nbytes, rel=0.02)
    assert torch.npu.memory_allocated() - before == pytest.approx(result.nbytes, rel=0.02)


def test_the_probes_pass_and_notice_a_limit_on_k(monkeypatch):
    overrides.register()
    names = [name for name in probes.PROBES if "top-k" in name]
    assert [probes.run(name).status for name in names] == ["ok", "ok"]
    real = sampling._survivors
    monkeypatch.setattr(sampling, "_survivors", lambda row, p, k: real(row, p, min(k, 1024)))
    assert probes.run(names[0]).status == "FAIL"
