"""The plan as `vllm serve` arrives at it."""

import pytest
from vllm.config import replace
from vllm.platforms import current_platform

from vllm_ascend.deployment.defaults import check_plan
from vllm_ascend.deployment.plan.config import plan_of
from vllm_ascend.deployment.plan.report import limits, summary
from vllm_ascend.device.chips import CHIPS
from vllm_ascend.graph.sizes import graph_sizes

A2 = CHIPS["a2"]
MODES = ("PIECEWISE", "FULL_DECODE_ONLY", "FULL_AND_PIECEWISE", "FULL")


@pytest.fixture
def deploy(configure, checkpoints, target, deep_target):
    def deploy(draft="dflash", **options):
        speculation = draft and checkpoints.speculation(draft, target, tokens=8)
        return configure(deep_target, speculative_config=speculation, **options)

    return deploy


@pytest.fixture
def old_driver(monkeypatch):
    monkeypatch.setenv("VLLM_ASCEND_DRIVER_VERSION", "24.1.0")


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("draft", [None, "dflash", "dspark", "eagle3"])
def test_defaults_admit_all_with_graphs_inside_old_streams(deploy, old_driver, draft, mode):
    config = deploy(draft, tensor_parallel_size=2, compilation_config={"cudagraph_mode": mode})
    plan = plan_of(config, A2)
    assert plan.deployment.admitted == plan.covered == 256
    assert plan.fits_streams
    if mode != "PIECEWISE":  # Its streams leave room for few sizes.
        for batch, rows in enumerate(plan.padded_rows(), start=1):
            assert rows <= batch * plan.deployment.verify_len * (9 / 8 if batch > 8 else 1)
    assert config.scheduler_config.max_num_batched_tokens == (4096 if draft else 2048)
    if draft in ("dflash", "dspark") and mode != "PIECEWISE":
        assert plan.draft_graphs[-1].requests == 256
    assert plan_of(replace(config), A2) == plan


def test_decode_sizes_are_thinned_to_fit_the_streams(configure, checkpoints, target, old_driver):
    tiers = [[1 + 16 * i, 16 * (i + 1), 16 - i] for i in range(16)]
    speculation = checkpoints.speculation(
        "dflash", target, tokens=16, num_speculative_tokens_per_batch_size=tiers
    )
    config = configure(target, speculative_config=speculation, tensor_parallel_size=2)
    plan = plan_of(config, A2)
    assert plan.fits_streams and plan.covered == 256
    assert plan.sizes.decode_requests[:8] == list(range(1, 9))


def test_the_default_mode(deploy, monkeypatch):
    config = deploy(tensor_parallel_size=2)
    plan = plan_of(config, A2)
    assert summary(plan) == (
        "256 of 256 requests admitted; FULL_AND_PIECEWISE graphs for decode batches up to 256 (48 "
        "target, 48 draft, 3.8% padding) and prompt steps up to 2048 rows (2145 pieces); 6723 of "
        "29960 streams"
    )
    assert limits(plan) == [] and plan_of(replace(config), A2) == plan
    assert plan_of(deploy(None), A2).prompt_sizes[-1] == 256 + 512
    assert plan_of(deploy(enforce_eager=True), A2).num_graphs == 0
    monkeypatch.setenv("VLLM_USE_BREAKABLE_CUDAGRAPH", "0")  # As the official plugin sets it.
    assert plan_of(replace(deploy()), A2).deployment.mode.name == "FULL_DECODE_ONLY"


@pytest.mark.parametrize(
    ("ranks", "prompt_sizes"), [(2, [64, 128, 192, 256, 320, 384, 512]), (4, [128, 256, 384])]
)
def test_an_old_driver_keeps_every_decode_graph_and_gets_the_pieces_that_fit(
    deploy, old_driver, ranks, prompt_sizes
):
    config = deploy(tensor_parallel_size=ranks)
    plan = plan_of(config, A2)
    assert plan.sizes.decode_requests == graph_sizes(256) and plan.prompt_sizes == prompt_sizes
    (limit,) = limits(plan)
    assert f"{len(prompt_sizes)} of 33 sizes" in limit.binds and "25.5.1" in limit.remedy


@pytest.mark.parametrize(
    ("sizes", "mode"),
    [
        ({"cudagraph_capture_sizes": [9, 18, 36]}, "FULL_AND_PIECEWISE"),
        ({"max_cudagraph_capture_size": 128}, "FULL_DECODE_ONLY"),
        ({"max_prefill_cudagraph_capture_tokens": 512}, "FULL_DECODE_ONLY"),
        ({"decode_cudagraph_capture_request_sizes": list(range(1, 257))}, "FULL_AND_PIECEWISE"),
        ({"max_decode_cudagraph_capture_requests": 16}, "FULL_AND_PIECEWISE"),
    ],
)
def test_sizes_that_fit_an_old_driver_without_pieces_still_start(deploy, old_driver, sizes, mode):
    plan = plan_of(replace(deploy(tensor_parallel_size=2, compilation_config=sizes)), A2)
    assert plan.fits_streams and plan.deployment.mode.name == mode


@pytest.mark.parametrize("draft", ["dflash", "dspark"])
def test_an_explicit_budget_is_kept_and_explained(deploy, draft):
    config = deploy(draft, max_num_batched_tokens=2048)
    assert config.scheduler_config.max_num_batched_tokens == 2048
    assert config.scheduler_config.max_num_active_seqs == 227
    plan = plan_of(config, A2)
    (limit,) = limits(plan)
    assert "admits 227 of 256" in limit.binds and "2304 is the least" in limit.remedy
    assert plan.covered == 227


@pytest.mark.parametrize(
    ("draft", "flag", "least"),
    [("dflash", "batched", 10), ("eagle3", "batched", 10), ("dflash", "scheduled", 9)],
)
def test_the_least_budget_that_is_advised_is_taken(deploy, draft, flag, least):
    name = f"max_num_{flag}_tokens"
    with pytest.raises(ValueError, match=f"--max-num-{flag}-tokens {least - 1} .* least {least}"):
        deploy(draft, max_num_seqs=4, **{name: least - 1})
    assert plan_of(deploy(draft, max_num_seqs=4, **{name: least}), A2).covered == 1


@pytest.mark.parametrize("flag", ["batched", "scheduled"])
def test_a_budget_without_room_for_prefill(deploy, flag):
    def advice(budget):
        config = deploy(max_num_seqs=4, **{f"max_num_{flag}_tokens": budget})
        return " ".join(map(str, limits(plan_of(config, A2))))

    drop = f"Drop --max-num-{flag}-tokens: the default"
    assert drop in advice(30) and f"--max-num-{flag}-tokens 36 is the least" in advice(30)
    assert drop in advice(36) and "leaves none for prefill" in advice(36)
    assert advice(256) == advice(None) == ""


@pytest.mark.parametrize(("seqs", "length"), [(1, 20), (256, 512), (2040, 512), (4096, 512)])
def test_the_default_budget_draws_no_advice(deploy, seqs, length):
    assert limits(plan_of(deploy(None, max_num_seqs=seqs, max_model_len=length), A2)) == []


def test_adaptive_verification_needs_a_block_for_every_sequence(configure, checkpoints, target):
    speculation = checkpoints.speculation("dflash", target, 8, enable_adaptive_verification=True)
    with pytest.raises(ValueError, match="2048 is too small for adaptive .* at least 2304"):
        configure(target, speculative_config=speculation, max_num_batched_tokens=2048)


def test_explicit_sizes_are_kept(deploy):
    sizes = {"decode_cudagraph_capture_request_sizes": [3, 50]}
    plan = plan_of(deploy(compilation_config=sizes), A2)
    assert [graph.requests for graph in plan.target_graphs if graph.pieces == 1] == [3, 50]
    assert "only 227 of 256" in limits(plan)[0].binds  # Pieces take those that fit 2,048 rows.


def test_too_many_graphs_are_refused_only_where_the_driver_has_the_limit(deploy, monkeypatch):
    sizes = {"cudagraph_mode": "PIECEWISE", "cudagraph_capture_sizes": list(range(9, 270, 9))}
    config = deploy(tensor_parallel_size=2, compilation_config=sizes)
    assert plan_of(config, A2).fits_streams
    monkeypatch.setenv("VLLM_ASCEND_DRIVER_VERSION", "24.1.0")
    with pytest.raises(ValueError, match="24.1.0.*1885 graphs need 5655 streams.*FULL_DECODE_ONLY"):
        check_plan(config, A2, "24.1.0")
    check_plan(config, A2, None)


def test_memory_is_set_aside_for_flash_attentions_workspace(deploy):
    pytest.importorskip("flash_attn_npu_3")
    reserve = current_platform.kv_cache_transient_reserve_bytes
    assert reserve(deploy()) == 0
    # 63 MiB of tiles. Then four heads of 64, 16 rows, and 32,768 keys in segments of 512.
    assert reserve(deploy(attention_backend="FLASH_ATTN")) == (63 << 20) + 2 * 4 * 16 * 65 * 65 * 4
