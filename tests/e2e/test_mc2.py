"""Engines whose small steps reach the experts by MC2, and whose large ones are gathered."""

import pytest

from tests.support import latent, probe, quantised, routed
from tests.support.engine import EXACT, Engine, greedy
from tests.support.reference import assert_greedy, random_prompts, tolerance, worst_draft_error

pytestmark = pytest.mark.software_npu
DRAFT_TOKENS = 3
LONG = 1100  # Over 512 rows for each of two ranks, and over one slice for four replicas.
TARGETS = {
    "glm-top-2": lambda checkpoints: routed.write(checkpoints, "glm", num_experts_per_tok=2),
    # Each rank of a replica has all its rows. GLM adds a shared expert's result to the others'.
    "glm": lambda checkpoints: routed.write(checkpoints, "glm"),
    "minimax": lambda checkpoints: routed.write(checkpoints, "minimax"),
    # Sequence parallelism splits the rows. An A3's MC2 takes none narrower.
    "deepseek": lambda checkpoints: latent.write(
        checkpoints, "v3", hidden_size=1024, n_routed_experts=16
    ),
}


@pytest.fixture(
    scope="module",
    params=[
        ("glm-top-2", "mtp", 2, 1),
        pytest.param(("glm", "mtp", 2, 2), marks=pytest.mark.nightly),
        pytest.param(("minimax", "dflash", 2, 2), marks=pytest.mark.nightly),
        pytest.param(("deepseek", "mtp", 4, 2), marks=pytest.mark.nightly),
    ],
    ids=lambda case: "{}-{}-dp{}-tp{}".format(*case),
)
def served(checkpoints, request):
    family, kind, replicas, ranks = request.param
    target = TARGETS[family](checkpoints)
    speculation, draft = routed.speculation(checkpoints, kind, target, DRAFT_TOKENS)
    with Engine(
        target,
        env={"HCCL_BUFFSIZE": "4096"},  # As one of the official tutorials has it.
        speculative_config=speculation,
        data_parallel_size=replicas,
        tensor_parallel_size=ranks,
        enable_expert_parallel=True,
        max_model_len=LONG + 16,
        max_num_seqs=4,
        max_num_batched_tokens=LONG + 16,
        compilation_config={
            "decode_cudagraph_capture_request_sizes": [3],
            "prefill_cudagraph_capture_token_sizes": [11],
        },
    ) as engine:
        engine.watch()
        engine.on_workers(probe.watch_dispatch)
        engine.on_workers(watch_experts)
        engine.on_workers(count_mtp_rows)
        yield engine, checkpoints.models[target], draft


def watch_experts(worker):
    """Graphs run their operators through these functions too."""
    from vllm_ascend.sim import hccl
    from vllm_ascend.sim.ops import moe

    meet, multiply = hccl.ProcessGroupHCCL.meet, moe.multiply_groups
    worker.products = []
    worker.is_in_mc2 = False

    def meeting(group, operator, arguments):
        worker.is_in_mc2 = operator == "dispatch"
        meet(group, operator, arguments)

    def multiplying(rows, experts, ends):
        worker.products.append(("MC2" if worker.is_in_mc2 else "gathered", len(rows), ends[-1]))
        return multiply(rows, experts, ends)

    hccl.ProcessGroupHCCL.meet, moe.multiply_groups = meeting, multiplying


def count_mtp_rows(worker):
    """vLLM makes no further passes in a step whose drafts no request could use."""
    proposer = worker.model_runner.speculator
    propose = proposer.propose
    worker.mtp_rows = 0

    def counting(input_batch, *args, **kwargs):
        if proposer.method == "mtp" and not kwargs.get("dummy_run"):
            further_passes = max(kwargs["num_speculative_tokens"] - 1, 0)
            worker.mtp_rows += input_batch.num_tokens + further_passes * input_batch.num_reqs
        return propose(input_batch, *args, **kwargs)

    proposer.propose = counting


def take_products(worker):
    """Each layer's first product, as its path, its rows, and how many of those are real."""
    products, worker.products = worker.products[::2], []
    return products


def serve(served, lengths, ranks, max_tokens=8):
    engine, target, draft = served
    prompts = random_prompts(lengths, seed=sum(lengths))
    engine.drafts(), engine.on_workers(probe.take_steps), engine.on_workers(take_products)
    assert_greedy(target, prompts, engine.tokens(prompts, greedy(max_tokens), ranks), EXACT)
    assert worst_draft_error(draft, target, engine.drafts()) < tolerance(EXACT)
    return engine.on_workers(probe.take_steps), engine.on_workers(take_products)


@pytest.mark.parametrize(
    ("lengths", "ranks", "mode"),
    [
        ([7], [1], "PIECEWISE"),
        ([5, 2, 3], [0, 0, 1], "FULL"),
        ([1, 37], [0, 1], "NONE"),
    ],
    ids=["idle ranks", "uneven decodes", "uneven rows without a graph"],
)
def test_small_steps_go_by_mc2(served, lengths, ranks, mode):
    steps, products = serve(served, lengths, ranks)
    assert mode in {step[0] for rank in steps for step in rank}
    assert {path for rank in products for path, _, _ in rank} == {"MC2"}


def buffers_mib(worker):
    from vllm.distributed import get_dp_group, get_ep_group

    return {group.device_group.buffer_mib for group in (get_dp_group(), get_ep_group())}


def test_a_large_hccl_buffsize_is_for_mc2_alone(served):
    engine, _, _ = served
    assert set().union(*engine.on_workers(buffers_mib)) == {200}


def test_steps_switch_paths_on_all_ranks_at_once(served):
    engine, target, _ = served
    _, products = serve(served, [4, LONG], [0, 1])
    # vLLM runs some idle steps after the last answer, which the ranks may be in the midst of.
    shortest = min(map(len, products))
    paths = [[path for path, _, _ in rank[:shortest]] for rank in products]
    assert all(rank == paths[0] for rank in paths)
    assert set(paths[0]) == {"MC2", "gathered"} and paths[0][-1] == "MC2"
    if len(products) == 8:
        gathered = [rows for path, rows, _ in products[0] if path == "gathered"]
        assert max(gathered) < LONG * target.config.num_experts_per_tok, "It was not sliced."


@pytest.mark.parametrize("lengths", [[6, 3], [LONG - 1]], ids=["by MC2", "gathered"])
def test_only_real_rows_reach_the_experts(served, lengths):
    """Not a graph's padding, an idle rank's rows, or MTP's of either kind."""
    engine, target, _ = served
    before, *_ = engine.on_workers(lambda worker: worker.mtp_rows)
    steps, products = serve(served, lengths, [0] * len(lengths))
    after, *_ = engine.on_workers(lambda worker: worker.mtp_rows)
    layers = sum(hasattr(layer.mlp, "experts") for layer in target.model.layers)
    rows = layers * sum(real for _, real, _, _ in steps[0]) + after - before
    reached = sum(real for rank in products for _, _, real in rank)
    assert reached == rows * target.config.num_experts_per_tok


def test_a_step_reads_and_updates_no_more_than_on_one_card(served):
    """There it reads once, and updates each call of attention."""
    engine, target, _ = served
    engine.on_workers(probe.watch_step_costs)
    # An idle rank drafts outside the methods that are watched, so none is left idle.
    replicas = engine.on_workers(lambda worker: worker.parallel_config.data_parallel_size)[0]
    serve(served, [5, 37, 6, 9][:replicas], list(range(replicas)))
    attention_calls = len(target.model.layers) + engine.on_workers(draft_attention_calls)[0]
    for steps in engine.on_workers(lambda worker: worker.step_costs):
        assert max(step["wait"] for step in steps) <= 1
        assert max(step["update"] for step in steps) == attention_calls


def draft_attention_calls(worker):
    speculation = worker.vllm_config.speculative_config
    if speculation.method == "mtp":
        return DRAFT_TOKENS
    return speculation.draft_model_config.hf_config.num_hidden_layers


def watch_quant_modes(worker):
    from vllm_ascend.sim import hccl

    meet = hccl.ProcessGroupHCCL.meet
    worker.quant_modes = []

    def meeting(group, operator, arguments):
        if operator == "dispatch":
            worker.quant_modes.append(arguments.quant_mode)
        meet(group, operator, arguments)

    hccl.ProcessGroupHCCL.meet = meeting


@pytest.mark.nightly
def test_int8_experts_rows_travel_as_int8(checkpoints):
    """The first layer's experts are W8A8, the second's W4A8, and the third's floats."""
    types = {r"0\.mlp\.experts": quantised.DYNAMIC, r"1\.mlp\.experts": quantised.W4A8}
    target = quantised.modelslim(checkpoints, checkpoints.target("qwen3_moe"), types)
    prompts = random_prompts(range(5, 45, 8))
    with Engine(
        target,
        env={"HCCL_BUFFSIZE": "1"},  # Less than MC2 needs for one row.
        dtype="float16",
        data_parallel_size=2,
        enable_expert_parallel=True,
        max_num_seqs=4,
        compilation_config={
            "decode_cudagraph_capture_request_sizes": [4],
            "prefill_cudagraph_capture_token_sizes": [16],
        },
    ) as engine:
        engine.on_workers(watch_quant_modes)
        answers = engine.tokens(prompts, greedy(16))
        modes, _ = engine.on_workers(lambda worker: worker.quant_modes)
    assert len(modes) >= 3 * 16 and modes == [2, 2, 0] * (len(modes) // 3)
    quantised.assert_within_fp16_noise(checkpoints.models[target], prompts, answers)
