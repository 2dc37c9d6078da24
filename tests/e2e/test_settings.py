"""Flags that `plan` approves, in engines: ignored ones, rare ones, and those that cost memory."""

import json

import pytest
import torch
from vllm import SamplingParams
from vllm.config import LoggingConfig

from tests.support import hybrids, probe, routed
from tests.support.checkpoints import FAVOURITES
from tests.support.engine import EXACT, Engine, greedy
from tests.support.families import Rope
from tests.support.planning import Deployment
from tests.support.reference import assert_greedy, random_prompts, tolerance, worst_draft_error

NIGHTLY = pytest.mark.nightly
THIN = dict(vocab_size=151_936, hidden_size=64, intermediate_size=64)
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}


def logging_to(file):
    handler = {"class": "logging.FileHandler", "filename": str(file)}
    vllm = {"handlers": ["file"], "level": "INFO"}
    config = {"version": 1, "handlers": {"file": handler}, "loggers": {"vllm": vllm}}
    config["disable_existing_loggers"] = False
    file.with_suffix(".json").write_text(json.dumps(config))
    return LoggingConfig(pylogging_config_file=str(file.with_suffix(".json")))


def test_a_tutorials_flags_are_logged_and_its_yarn_is_transformers(checkpoints, tmp_path):
    """The override names no rotary base, and the length is past max_position_embeddings."""
    base = {"rope_type": "default", "rope_theta": 1e3}
    target = checkpoints.target(max_position_embeddings=128, rope_parameters=Rope(base))
    scaled = checkpoints.target(max_position_embeddings=512, rope_parameters=Rope(base | YARN))
    options = dict(
        attention_config={"indexer_kv_dtype": "int8"},
        compilation_config={"custom_ops": ["none"], "compile_sizes": [4]},
        moe_backend="triton",
        hf_overrides={"rope_parameters": YARN},
        logging_config=logging_to(tmp_path / "server.log"),
        async_scheduling_depth=3,
        speculative_config=checkpoints.speculation("ngram", target),
    )
    prompts = random_prompts([5, 300, 1])
    with Engine(target, **options) as engine:
        engine.on_workers(probe.poison_cache)
        assert_greedy(checkpoints.models[scaled], prompts, engine.tokens(prompts), EXACT)
    lines = (tmp_path / "server.log").read_text().splitlines()
    assert sorted(line.split()[0] for line in lines if "is ignored on Ascend" in line) == [
        "--attention-config.indexer_kv_dtype",
        "--compilation-config.compile_sizes",
        "--compilation-config.custom_ops",
        "--moe-backend",
    ]


@pytest.mark.software_npu
def test_a_hybrid_with_fewer_blocks_than_sequences(checkpoints):
    shape = dict(vocab_size=32_000, linear_key_head_dim=128, linear_value_head_dim=128)
    target = hybrids.write(checkpoints, "qwen3_next", linear_num_value_heads=12, **shape)
    options = dict(max_num_seqs=256, max_model_len=128)
    options["compilation_config"] = {
        "decode_cudagraph_capture_request_sizes": [4],
        "prefill_cudagraph_capture_token_sizes": [16],
    }
    roomy = Deployment(target, **options).plan()["memory"]
    # What the plan sets aside, and a cache of 12 MiB.
    gib = roomy["budget_gib"] - roomy["kv_cache_gib"] + 12 / 1024
    deployment = Deployment(target, gib, **options)
    assert 1 < deployment.plan()["admitted_requests"] < 40

    def sizes(worker):
        return worker.model_runner.kv_cache_config.num_blocks, worker.model_runner.max_num_reqs

    with deployment.start() as engine:
        blocks, slots = engine.on_workers(sizes)[0]
        assert blocks < slots
        prompts = random_prompts([3, 9, 1])
        answers = engine.tokens(prompts, greedy(2))
    assert_greedy(checkpoints.models[target], prompts, answers, exact=False)


@NIGHTLY
def test_a_scheduler_in_its_own_process_stays_within_the_workers_slots(checkpoints):
    """The workers lower max_num_seqs to what the states allow, and nobody tells the scheduler."""
    target, prompts = hybrids.write(checkpoints, "qwen3_next"), random_prompts([3] * 12)
    options = dict(tensor_parallel_size=2, max_num_seqs=256, num_gpu_blocks_override=21)
    with Engine(target, max_model_len=128, enforce_eager=True, **options) as engine:
        engine.on_workers(probe.watch_dispatch)
        assert_greedy(checkpoints.models[target], prompts, engine.tokens(prompts, greedy(4)), EXACT)
        slots = engine.on_workers(lambda worker: worker.model_runner.max_num_reqs)[0]
        steps = engine.on_workers(probe.take_steps)[0]
    assert max(len(rows) for *_, rows in steps) == slots < len(prompts)


@pytest.mark.software_npu
def test_wide_log_probabilities_stay_within_their_reserve(checkpoints):
    def peak_and_allowance(worker):
        return torch.accelerator.max_memory_reserved(), worker.requested_memory

    options = dict(dtype="bfloat16", enforce_eager=True, kv_cache_memory_bytes=None)
    options |= dict(max_model_len=4096, max_num_batched_tokens=256, max_num_seqs=2)
    target, env = checkpoints.target(**THIN), {"VLLM_ASCEND_SIM_GIB": "3"}
    plain = dict(max_tokens=1, detokenize=False, flat_logprobs=True)
    with Engine(target, env, max_logprobs=-1, **options) as engine:
        with pytest.raises(RuntimeError, match="prompt_logprobs asks for 151936.*Ask for fewer"):
            engine.generate(random_prompts([4000]), SamplingParams(prompt_logprobs=-1, **plain))
        params = SamplingParams(logprobs=-1, prompt_logprobs=500, **plain)
        (result,) = engine.generate(random_prompts([300]), params)
        ((peak, allowance),) = engine.on_workers(peak_and_allowance)
    assert len(result.outputs[0].logprobs[0]) == THIN["vocab_size"]
    assert len(result.prompt_logprobs[-1]) >= 500
    assert peak < allowance - 2**30  # Most of the reserve is still free for longer prompts.


@NIGHTLY
def test_the_samplers_rare_flags(checkpoints):
    target, prompt, forced = checkpoints.target(), random_prompts([9])[0], [7, 200, 65, 3]
    model, masked = checkpoints.models[target], FAVOURITES[0]
    options = dict(masked_token_ids=[masked], logprobs_mode="processed_logprobs")
    options |= dict(return_sampling_mask=True, enable_trace_replay=True)
    sampling = dict(top_k=3, seed=0, logprobs=3, ignore_eos=True)
    with Engine(target, **options) as engine:
        (sampled,) = engine.generate([prompt], SamplingParams(max_tokens=12, **sampling))
        params = SamplingParams(trace_decode_token_ids=forced, max_tokens=4, **sampling)
        assert engine.tokens([prompt], params) == [forced]
    (answer,) = sampled.outputs
    with torch.no_grad():
        logits = model(torch.tensor([prompt + answer.token_ids[:-1]])).logits[0, len(prompt) - 1 :]
    assert masked in logits.argmax(-1)
    logits[:, masked] = -torch.inf
    values, tokens = logits.topk(3)
    for step, reported in enumerate(answer.logprobs):
        expected = dict(zip(tokens[step].tolist(), values[step].log_softmax(-1), strict=True))
        assert set(answer.sampling_mask.token_ids[step]) == expected.keys()
        for token, logprob in expected.items():
            assert abs(reported[token].logprob - logprob) < tolerance(EXACT)


@NIGHTLY
@pytest.mark.parametrize(("history", "state"), [("float32", "float16"), ("float16", "bfloat16")])
def test_a_hybrids_rare_flags(checkpoints, history, state):
    target = hybrids.write(checkpoints)
    speculation, reference = routed.speculation(checkpoints, "mtp", target)
    options = dict(mamba_cache_dtype=history, mamba_ssm_cache_dtype=state, dtype="bfloat16")
    options |= dict(prefix_match_unit=16, enable_mamba_shared_prefix_checkpoint=True)
    options |= dict(language_model_only=True, max_num_seqs=3, async_scheduling_depth=3)
    shared, *tails = random_prompts([170, 20, 30, 9])
    prompts, model = [shared + tail for tail in tails], checkpoints.models[target]
    with Engine(target, speculative_config=speculation, **options) as engine:
        engine.watch()
        answers, cached = routed.answers_joining(engine, prompts, greedy(12), every=4)
        drafts = engine.drafts()
    assert cached
    assert_greedy(model, prompts, answers, exact=False)
    assert worst_draft_error(reference, model, drafts) < tolerance(exact=False)


@NIGHTLY
def test_experts_placed_in_turn_and_read_only_by_their_rank(checkpoints, prompts):
    def expert_map(worker):
        layers = worker.model_runner.get_model().modules()
        return next(m.expert_map for m in layers if hasattr(m, "w2_weight")).tolist()

    target = routed.write(checkpoints, "glm")
    options = dict(tensor_parallel_size=2, enable_expert_parallel=True, enforce_eager=True)
    options |= dict(expert_placement_strategy="round_robin", enable_ep_weight_filter=True)
    with Engine(target, **options) as engine:
        assert engine.on_workers(expert_map)[0][:4] == [0, -1, 1, -1]
        assert_greedy(checkpoints.models[target], prompts, engine.tokens(prompts, greedy(6)), EXACT)
