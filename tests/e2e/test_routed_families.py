"""GLM-4.5 and MiniMax-M2, whose experts are chosen by sigmoid scores and a bias."""

import pytest

from tests.support import probe, quantiles, quantised, routed
from tests.support.engine import Engine, greedy
from tests.support.marks import nightly
from tests.support.reference import median_draft_error, random_prompts

EXPERT_PARALLEL = dict(tensor_parallel_size=2, enable_expert_parallel=True)
GRAPHS = {"decode_cudagraph_capture_request_sizes": [1, 3, 8]}


@pytest.mark.parametrize(
    ("case", "kind", "options"),
    [
        ("glm", "mtp", {}),
        ("minimax", "dflash", dict(tensor_parallel_size=2)),
        nightly("glm-air", "mtp", EXPERT_PARALLEL | dict(enable_batch_sharded_sampling=True)),
        nightly("glm", "ngram", dict(tensor_parallel_size=2)),
        nightly("minimax", "eagle3", {}),
        nightly("minimax-bare", "dspark", {}),
        nightly("minimax", "dspark", EXPERT_PARALLEL | dict(tensor_parallel_size=4)),
    ],
)
def test_as_transformers(checkpoints, case, kind, options):
    target = routed.write(checkpoints, case)
    speculation, draft = routed.speculation(checkpoints, kind, target)
    options = options | dict(speculative_config=speculation, compilation_config=GRAPHS)
    with Engine(target, max_num_batched_tokens=128, **options) as engine:
        engine.on_workers(probe.watch_dispatch)
        routed.assert_serves(checkpoints, engine, target, draft)
        steps = engine.on_workers(probe.take_steps)[0]
    assert any(mode == "FULL" and real < padded for mode, real, padded, _ in steps)


@pytest.mark.nightly
@pytest.mark.parametrize(("case", "ranks"), [("glm", 1), ("minimax", 1), ("minimax", 2)])
def test_bf16_errs_no_more_than_twice_as_much_as_transformers(checkpoints, case, ranks):
    target, prompts = routed.write(checkpoints, case), random_prompts(range(5, 85, 10))
    with Engine(target, dtype="bfloat16", tensor_parallel_size=ranks, enforce_eager=True) as engine:
        answers = engine.tokens(prompts, greedy(48))
    quantiles.assert_as_close_as_transformers(checkpoints.models[target], prompts, answers)


@pytest.mark.parametrize(
    ("case", "kind", "recipe", "options"),
    [
        ("minimax", "eagle3", routed.RECIPES["minimax"], {}),
        nightly("minimax", "dflash", routed.RECIPES["minimax"], EXPERT_PARALLEL),
        nightly("glm", "mtp", routed.RECIPES["glm"], {}),
        nightly("glm", "mtp", {r"self_attn|mlp.*_proj": quantised.DYNAMIC}, EXPERT_PARALLEL),
    ],
)
def test_w8a8(checkpoints, case, kind, recipe, options):
    source, prompts = routed.write(checkpoints, case), random_prompts(range(5, 85, 10))
    target = quantised.modelslim(checkpoints, source, recipe)
    # One pass of MTP: each has experts that int8's noise can flip, and the next inherits that.
    speculation, draft = routed.speculation(checkpoints, kind, source, 1 if kind == "mtp" else 3)
    options = options | dict(speculative_config=speculation, compilation_config=GRAPHS)
    with Engine(target, dtype="float16", **options) as engine:
        engine.watch()
        answers, drafts = engine.tokens(prompts, greedy(16)), engine.drafts()
    rounded, exact = (
        quantised.logprob_errors(checkpoints.models[model], prompts, answers)
        for model in (target, source)
    )
    model = checkpoints.models[target]
    of_drafts = median_draft_error(draft, model, drafts)
    print(f"From the rounding reference {rounded}, the float one {exact}; drafts {of_drafts}")
    assert rounded[0] < exact[0] and rounded[0] < 0.25 and of_drafts < 1
