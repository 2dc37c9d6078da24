"""Whatever `vllm-ascend plan` approves starts and answers, and an engine refuses in its words."""

import random
import re

import pytest

from tests.support.engine import greedy
from tests.support.planning import Deployment
from tests.support.reference import random_prompts

NIGHTLY = pytest.mark.nightly
QUICK, SEEDS = (6, 8, 47, 66), range(90)
DRAFTS = (None, "ngram", "dflash", "dflash", "dflash2", "dspark", "dspark-reduced", "eagle3")
MODES = ("NONE", "PIECEWISE", "FULL", "FULL_AND_PIECEWISE", "FULL_DECODE_ONLY")
SHAPES = {
    "num_attention_heads": [2, 8, 16],
    "num_key_value_heads": [1],
    "head_dim": [32, 80, 128],
    "intermediate_size": [72, 129],
}


def some(chance, share, choices):
    return {name: chance.choice(v) for name, v in choices.items() if chance.random() < share}


def draw(seed, checkpoints):
    chance = random.Random(seed)
    kind = chance.choice(["qwen3", "qwen3_moe", "llama"])
    target = checkpoints.target(kind, **some(chance, 0.15, SHAPES))
    draft, k = chance.choice(DRAFTS), chance.choice([1, 2, 3, 7, 15, 16])
    options = {"max_num_seqs": chance.choice([1, 2, 3, 5]), "kv_cache_memory_bytes": 32 << 20}
    sizes = [{}, {"max_cudagraph_capture_size": 1}, {"cudagraph_capture_sizes": [3, 700]}]
    odd_but_served = {
        "max_model_len": [1, 12, 127, 128, 129, -1],
        "max_num_batched_tokens": [5, k + 1, k + 2, 2 * k + 3, 33],
        "max_num_scheduled_tokens": [1, k, k + 1, 40],
        "max_num_active_seqs": [1],
        "long_prefill_token_threshold": [1, 3, 17],
        "enable_prefix_caching": [False],
        "async_scheduling": [False],
        "dtype": ["float16"],
        "max_logprobs": [0, -1],
        "compilation_config": [{"cudagraph_mode": m} | size for m in MODES for size in sizes],
    }
    options |= some(chance, 0.3, odd_but_served)
    often_refused = {
        "enable_chunked_prefill": [False],
        "kv_cache_dtype": ["float16", "bfloat16", "fp8"],
        "enable_expert_parallel": [True],
        "enable_return_routed_experts": [True],
        "max_num_seqs": [0, 4097],
    }
    options |= some(chance, 0.05, often_refused)
    if chance.random() < 0.15:
        options |= chance.choice([{"tensor_parallel_size": n} for n in (2, 2, 3)])
    else:  # A worker in another process gives its sentence only to the log.
        caches = {"num_gpu_blocks_override": [1, 2, 5, 6], "kv_cache_memory_bytes": [1, 1 << 20]}
        options |= some(chance, 0.15, caches)
    if draft:
        settings = {
            "num_speculative_tokens_per_batch_size": [[[1, 1, k], [2, 8, 0]], [[1, 8, 1]]],
            "enable_adaptive_verification": [True],
            "kv_cache_dtype": ["float16", "bfloat16", "fp8"],
            "draft_sample_method": ["greedy"],
        }
        extra = some(chance, 0.15, settings)
        options["speculative_config"] = checkpoints.speculation(draft, target, k, **extra)
    return Deployment(target, **options)


def assert_answers(deployment, facts):
    assert not isinstance(facts, str), facts
    longest = min(facts["memory"]["max_model_len"] - 4, 140)
    prompts = random_prompts([1, longest, 3])
    with deployment.start() as engine:
        answers = engine.generate(prompts, greedy(4, logprobs=None))
    assert [len(answer.outputs[0].token_ids) for answer in answers] == [4, 4, 4]


def assert_agreement(deployment):
    """Follows a refusal's advice, so that the least value that it allows is tried too."""
    print(deployment.options)
    while isinstance(verdict := deployment.plan(), str):
        print(verdict)
        with pytest.raises(RuntimeError) as refusal, deployment.start():
            pass
        # pydantic gives a field's name and value in words of its own.
        assert re.sub(r"^\w+ is \S+: ", "", verdict) in str(refusal.value)
        assert "fails in" not in verdict and "vLLM cannot build" not in verdict
        assert "deprecated cudagraph_capture_sizes" not in verdict, "No draw mixes the two kinds."
        advised = re.findall(
            r"--([a-z-]+) \d+ [^.]*\. (?:Drop it, or u|U)se at least (\d+)", verdict
        )
        advised += re.findall(r"or --(max-model-len) (\d+)", verdict)
        changes = {flag.replace("-", "_"): int(value) for flag, value in advised}
        if not changes:
            return
        assert not changes.items() <= deployment.options.items(), "It advises what it refuses."
        deployment.options |= changes
    assert_answers(deployment, verdict)


@pytest.mark.parametrize(
    "seed", [seed if seed in QUICK else pytest.param(seed, marks=NIGHTLY) for seed in SEEDS]
)
def test_drawn_deployments(checkpoints, seed):
    assert_agreement(draw(seed, checkpoints))


@NIGHTLY
def test_the_most_sequences(checkpoints):
    options = dict(max_num_batched_tokens=4100, max_model_len=16, enforce_eager=True)
    deployment = Deployment(checkpoints.target("qwen3"), max_num_seqs=4097, **options)
    deployment.options["max_num_seqs"] = int(re.search(r"at most (\d+)", deployment.plan())[1])
    assert_answers(deployment, deployment.plan())


def test_a_draft_with_settings_of_its_own_and_fewer_active_requests(checkpoints):
    """vLLM copies the configuration for such a draft, and derives its graph sizes again."""
    target = checkpoints.target("qwen3")
    speculation = checkpoints.speculation("eagle3", target, 2, kv_cache_dtype="bfloat16")
    options = dict(max_num_active_seqs=2, kv_cache_memory_bytes=32 << 20)
    deployment = Deployment(target, speculative_config=speculation, **options)
    assert_answers(deployment, deployment.plan())
