"""Tiny GLM-4.5 and MiniMax-M2, with the keys that their published configurations have."""

import functools
import json
from pathlib import Path

from tests.support.engine import EXACT, greedy
from tests.support.families import HALF_ROTARY
from tests.support.mtp_layers import add_mtp_layer, randomize_routing_bias
from tests.support.reference import (
    Answer,
    assert_greedy,
    random_prompts,
    tolerance,
    worst_draft_error,
)

GLM = HALF_ROTARY | dict(
    n_routed_experts=12,
    num_experts_per_tok=3,
    moe_intermediate_size=64,
    routed_scaling_factor=2.5,
    attention_bias=True,
)
MINIMAX = dict(num_local_experts=8, num_experts_per_tok=3, intermediate_size=64)
FAMILIES = {
    "glm": ("glm4_moe", GLM | dict(use_qk_norm=True, n_group=4, topk_group=2)),
    "glm-air": ("glm4_moe", GLM | dict(routed_scaling_factor=1.0)),
    "minimax": (
        "minimax_m2",
        HALF_ROTARY
        | MINIMAX
        | dict(rotary_dim=32, scoring_func="sigmoid", use_routing_bias=True, num_mtp_modules=3),
    ),
    "minimax-bare": ("minimax_m2", MINIMAX),  # As transformers writes a new one.
}
# What ModelSlim's recipes quantise (lab_practice/glm4_moe and minimax_m2). GLM's MTP stays float.
RECIPES = {
    "glm": {r"layers\.3\.": "FLOAT", r"self_attn|mlp\.experts": "W8A8_DYNAMIC"},
    "minimax": {r"self_attn|block_sparse_moe\.experts": "W8A8_DYNAMIC"},
}


@functools.cache
def write(checkpoints, case, **overrides):
    """Returns the folder. A GLM has an MTP layer, whose reference is `models[folder, "mtp"]`."""
    kind, options = FAMILIES[case]
    folder = checkpoints.target(kind, **options | overrides)
    model = randomize_routing_bias(checkpoints.models[folder], seed=6)
    model.save_pretrained(folder)
    if kind == "glm4_moe":
        checkpoints.models[folder, "mtp"] = add_mtp_layer(folder, model)
        path = Path(folder, "config.json")
        config = json.loads(path.read_text())
        config["num_nextn_predict_layers"] = config.pop("num_mtp_layers", 1)
        path.write_text(json.dumps(config))
    return folder


def speculation(checkpoints, kind, target, tokens=3):
    """A speculative_config, and the reference for its drafts."""
    if kind != "mtp":
        config = checkpoints.speculation(kind, target, tokens)
        return config, checkpoints.models.get(config.get("model"))
    config = dict(method=kind, num_speculative_tokens=tokens, draft_sample_method="probabilistic")
    return config, checkpoints.models[target, kind]


def answers_joining(engine, prompts, params, every=2):
    """Each request joins `every` steps after the one before. Also returns the cached tokens."""

    def run(llm):
        core = llm.llm_engine
        waiting = list(enumerate(prompts))
        done = {}
        steps = 0
        while waiting or core.has_unfinished_requests():
            if waiting and (steps % every == 0 or not core.has_unfinished_requests()):
                index, prompt = waiting.pop(0)
                core.add_request(str(index), {"prompt_token_ids": prompt}, params)
            done |= {int(out.request_id): out for out in core.step() if out.finished}
            steps += 1
        return [done[index] for index in range(len(prompts))]

    outputs = engine.call(run)
    return list(map(Answer.of_output, outputs)), sum(out.num_cached_tokens for out in outputs)


def assert_serves(checkpoints, engine, target, draft):
    """Requests join one by one, and two share 260 tokens, over a poisoned cache."""
    shared, *others = random_prompts([260, 5, 1, 40, 9], seed=3)
    prompts = [shared + others[0], *others[1:], shared + others[-1]]
    engine.watch()
    answers, cached = answers_joining(engine, prompts, greedy(12))
    assert_greedy(checkpoints.models[target], prompts, answers, EXACT)
    assert cached
    if draft:
        drafts = engine.drafts()
        assert worst_draft_error(draft, checkpoints.models[target], drafts) < tolerance(EXACT)


def count_expert_rows(worker):
    """The software NPU runs a graph's operators through this function too."""
    from vllm_ascend.sim.ops import moe

    multiply = moe.multiply_groups
    worker.expert_rows = []

    def counting(rows, experts, ends):
        worker.expert_rows.append(ends[-1])
        return multiply(rows, experts, ends)

    moe.multiply_groups = counting
