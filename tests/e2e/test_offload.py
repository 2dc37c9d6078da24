"""Blocks come back from the host and from a Mooncake store, into a cache that has been poisoned."""

import shutil

import httpx
import pytest
import torch

from tests.support import (
    deepseek_v4,
    disaggregation,
    glm5_next,
    hybrids,
    inkling,
    int8_cache,
    kimi,
    latent,
    minimax_m3,
    offload,
    probe,
    qwen4,
    routed,
)
from tests.support.engine import EXACT, Engine, greedy
from tests.support.offload import PROMPTS, assert_alike, forget, run, running_store
from tests.support.planning import flags_of, run_plan
from tests.support.reference import (
    Answer,
    assert_greedy,
    assert_same_drafts,
    median_draft_error,
    random_prompts,
    tolerance,
    worst_draft_error,
)
from tools.server import serve

nightly = pytest.mark.nightly
pytestmark = pytest.mark.software_npu  # They compare in fp32, and reach the store over TCP.
SMALL = dict(
    max_num_seqs=4,
    max_num_batched_tokens=256,
    compilation_config={
        "decode_cudagraph_capture_request_sizes": [4],
        "prefill_cudagraph_capture_token_sizes": [32],
    },
)
TP2 = dict(tensor_parallel_size=2)


def assert_right(checkpoints, target, reference, result, prompts=PROMPTS):
    model = checkpoints.models[target]
    assert_greedy(model, prompts, result.answers, EXACT)
    if reference is not None:
        # With an indexer, one of these prompts' drafts is 0.01 from the reference's on any engine.
        judge = median_draft_error if hasattr(model.config, "index_topk") else worst_draft_error
        assert judge(reference, model, result.drafts) < tolerance(EXACT)


@pytest.fixture(scope="module")
def dense(checkpoints):
    """The card holds 12 blocks, and the host 51."""
    target = checkpoints.target("qwen3")
    speculation, reference = routed.speculation(checkpoints, "dflash", target)
    options = SMALL | dict(
        speculative_config=speculation, kv_offloading_size=1 / 32, num_gpu_blocks_override=12
    )
    with Engine(target, **options) as engine:
        engine.watch()
        yield engine, target, reference, options


def test_blocks_come_back_from_the_host(checkpoints, dense):
    engine, target, reference, _ = dense
    cold = run(engine)
    forget(engine)
    engine.on_workers(probe.watch_dispatch)
    warm = run(engine)
    assert cold.external_hits == 0 and warm.cached_tokens == [256, 384, 256]
    assert warm.external_hits >= 640 and warm.from_host > 0
    assert_alike(cold, warm)
    assert_right(checkpoints, target, reference, warm)
    assert "NONE" not in {mode for mode, *_ in engine.on_workers(probe.take_steps)[0]}


def test_blocks_that_the_card_has_evicted(checkpoints, dense):
    """Each is overwritten right after it has been saved, and some requests are preempted."""
    engine, target, *_ = dense
    prompts = random_prompts([380] * 6, seed=8)
    run(engine, prompts)
    again = run(engine, prompts)
    assert min(again.cached_tokens) >= 256 and again.external_hits >= 4 * 256
    assert_greedy(checkpoints.models[target], prompts, again.answers, EXACT)


def host_blocks_and_bytes(worker):
    from vllm.distributed.kv_transfer import get_kv_transfer_group

    tensors = get_kv_transfer_group().connector_worker.worker._endpoint._cpu_tensors
    assert all(tensor.is_pinned() for tensor in tensors)
    return len(tensors[0]), sum(tensor.nbytes for tensor in tensors)


def test_plan_knows_what_the_host_holds(dense):
    engine, target, _, options = dense
    ((num_blocks, size),) = engine.on_workers(host_blocks_and_bytes)
    memory = run_plan(target, *flags_of(options), "--max-model-len", 512, "--dtype", "bfloat16")[
        "memory"
    ]
    assert 0.95 < size / 2**30 / memory["offloading_gib"] <= 1
    assert memory["offloading_tokens"] // 128 // 2 == num_blocks  # The engine's are in fp32.


def lose_loads(worker):
    copy = torch._foreach_copy_
    torch._foreach_copy_ = lambda to, *args, **options: to[0].is_cpu and copy(to, *args, **options)


def test_a_lost_load_would_show(checkpoints, dense):
    """This spoils the engine, so it is the last to use it."""
    engine, target, *_ = dense
    run(engine)
    forget(engine)
    engine.on_workers(lose_loads)
    answers = engine.tokens(PROMPTS[:1], greedy(1))
    with pytest.raises(AssertionError):
        assert_greedy(checkpoints.models[target], PROMPTS[:1], answers, EXACT)


def drafted_by(kind, write):
    def case(checkpoints):
        target = write(checkpoints)
        return target, *routed.speculation(checkpoints, kind, target)

    return case


def with_more_heads_than_the_target(checkpoints):
    """Both ranks hold the target's one KV head, and each holds another of the draft's."""
    return drafted_by("dflash", lambda c: c.target("qwen3", num_key_value_heads=1))(checkpoints)


def v4(draft):
    def case(checkpoints):
        target = deepseek_v4.write(checkpoints, draft)
        return target, deepseek_v4.speculation(draft), checkpoints.models[target, draft]

    return case


def inkling_with_three_modules(checkpoints):
    """Its reference does not draft within a prompt, so drafts are held only to the cold run's."""
    return inkling.write(checkpoints), deepseek_v4.speculation("mtp"), None


def minimax_m3_with_its_draft(checkpoints):
    target = minimax_m3.write(checkpoints, blocks=2)
    return target, deepseek_v4.speculation("dspark"), checkpoints.models[target, "dspark"].logits


def latent_with(kind, name):
    return drafted_by(kind, lambda checkpoints: latent.write(checkpoints, name))


TEXT_ONLY = dict(language_model_only=True, kv_cache_memory_bytes=128 << 20)
CASES = {
    "sparse-mtp": (latent_with("mtp", "v3.2"), {}),
    "hybrid-mtp": (drafted_by("mtp", hybrids.write), TEXT_ONLY),
    "dense-window": (drafted_by("dflash-window", lambda c: c.target("qwen3")), {}),
    "dense-eagle3": (drafted_by("eagle3", lambda c: c.target("qwen3")), {}),
    "dense-tp2": (with_more_heads_than_the_target, TP2),
    "dense-pp2": (drafted_by("ngram", lambda c: c.target("qwen3")), dict(pipeline_parallel_size=2)),
    "latent-dspark": (latent_with("dspark", "v3"), {}),
    "int8-mtp": (latent_with("mtp", "glm-5"), dict(kv_cache_dtype="int8")),
    "hybrid-window-tp2": (drafted_by("dflash-window", hybrids.write), TEXT_ONLY | TP2),
    "v4-mtp": (v4("mtp"), {}),
    "v4-dspark-tp2": (v4("dspark"), TP2),
    "qwen4-mtp": (drafted_by("mtp", qwen4.write), TEXT_ONLY),
    "glm-5.3-flash-mtp": (drafted_by("mtp", glm5_next.write), TEXT_ONLY),
    "inkling-mtp": (inkling_with_three_modules, TEXT_ONLY),
    "m3-dspark": (minimax_m3_with_its_draft, TEXT_ONLY),
    "kimi-dflash": (drafted_by("dflash", kimi.write), kimi.ENGINE_OPTIONS),
}
IN_CI = ("sparse-mtp", "hybrid-mtp")


def empty_the_store(llm):
    store, _ = offload.scheduler_of(llm).connector.sub_connectors
    assert store.reset_cache()


@pytest.mark.parametrize(
    "case", [name if name in IN_CI else pytest.param(name, marks=nightly) for name in CASES]
)
def test_each_cache_comes_back_from_the_store_and_then_from_the_host(checkpoints, case):
    """The two flags make a MultiConnector, which asks the store first."""
    write, options = CASES[case]
    target, speculation, reference = write(checkpoints)
    options = SMALL | options | dict(speculative_config=speculation, kv_offloading_size=0.125)
    prompts = PROMPTS
    if case == "hybrid-window-tp2":  # A narrower draft fills its page with 512 tokens.
        prompts = [offload.SHARED + prompt for prompt in PROMPTS]
        options.update(max_model_len=768)
    with running_store() as store, Engine(target, **options, **store.options()) as engine:
        engine.watch()
        if "kv_cache_dtype" in options:  # Loads end in any order, so the batches vary.
            engine.on_workers(int8_cache.repeat_ties)
        cold = run(engine, prompts)
        forget(engine)
        stored = run(engine, prompts)
        forget(engine)
        engine.call(empty_the_store)
        offloaded = run(engine, prompts)
    assert cold.external_hits == 0 and cold.drafts
    for warm in (stored, offloaded):
        assert_alike(cold, warm)
        assert min(warm.cached_tokens) >= 128 and warm.external_hits >= 256
    assert stored.from_store > 0 and stored.from_host == 0
    assert offloaded.from_host > 0 and offloaded.from_store == 0
    if "kv_cache_dtype" not in options:  # test_int8_cache.py judges the rounding.
        assert_right(checkpoints, target, reference, offloaded, prompts)


@nightly
def test_only_a_like_server_reads_anothers_blocks(checkpoints, tmp_path):
    target = checkpoints.target("qwen3")
    speculation = checkpoints.speculation("dflash", target)
    usual = dict(enforce_eager=True, speculative_config=speculation)
    others = {
        "fine-tune": dict(model=checkpoints.target("qwen3", seed=2)),
        "dtype": dict(dtype="float16"),
        "draft": dict(speculative_config=checkpoints.speculation("speculators", target)),
        "ranks": TP2,
    }
    copy = shutil.copytree(target, tmp_path / "elsewhere")
    tutorial = dict(backend="mooncake", lookup_rpc_port="0", load_async=False)
    with running_store() as store:
        official = store.options("AscendStoreConnector", **tutorial)
        with Engine(target, **usual, **official) as first:
            first.watch()
            cold = run(first)
            with Engine(str(copy), **usual, **official) as second:
                second.watch()
                warm = run(second)
            assert warm.cached_tokens == [256, 384, 256] and warm.from_store > 0
            assert_alike(cold, warm)
            for name, options in others.items():
                with Engine(**dict(model=target) | usual | official | options) as other:
                    other.watch()
                    result = run(other, PROMPTS[:1])
                assert (result.external_hits, result.from_store) == (0, 0), name

            forget(first)
            assert run(first).from_store > 0  # They have not taken its socket or its blocks.
            forget(first)
            store.master.kill()
            alone = run(first)
    assert alone.external_hits == 0
    assert_alike(cold, alone)


@nightly
def test_data_parallel_ranks_share_the_store_and_each_has_its_own_host_memory(checkpoints):
    target, speculation, _ = latent_with("mtp", "v3")(checkpoints)
    options = SMALL | dict(speculative_config=speculation, kv_offloading_size=0.05)
    options.update(data_parallel_size=2, enable_expert_parallel=True)
    prompts = random_prompts([300, 270], seed=10)

    def serve_on(ranks):
        """Returns each prompt's cached tokens, and whether any came from the host."""
        before = engine.counter("vllm:kv_offload_load_bytes")
        outputs = engine.generate(prompts, greedy(offload.NEW_TOKENS), ranks)
        answers = list(map(Answer.of_output, outputs))
        assert_greedy(checkpoints.models[target], prompts, answers, EXACT)
        assert disaggregation.frees_its_blocks(engine)
        engine.on_workers(probe.poison_cache)
        from_host = engine.counter("vllm:kv_offload_load_bytes") - before
        return [output.num_cached_tokens for output in outputs], from_host > 0

    with running_store() as store, Engine(target, **options, **store.options()) as engine:
        assert serve_on([0, 1]) == ([0, 0], False)
        assert serve_on([1, 0]) == ([256, 256], False)
        store.master.kill()
        assert serve_on([0, 1]) == ([256, 256], True)


@nightly
def test_the_tutorials_pair_with_a_store_beside_each(checkpoints):
    """The store borrows MooncakeConnector's engine. The prefill server's second run reads it."""
    target, speculation, _ = latent_with("mtp", "v3")(checkpoints)

    def start(store, role, **options):
        options |= store.options("AscendStoreConnector", backend="mooncake")
        children = [
            dict(kv_connector="MooncakeConnectorV1", kv_role=role, kv_port="20001"),
            options["kv_transfer_config"] | dict(kv_role=role),
        ]
        options["kv_transfer_config"] = dict(
            kv_connector="MultiConnector",
            kv_role=role,
            kv_connector_extra_config={"connectors": children},
        )
        return disaggregation.start(target, role, speculative_config=speculation, **options)

    with (
        running_store() as store,
        start(store, "kv_producer") as prefill,
        start(store, "kv_consumer", kv_offloading_size=0.05) as decode,
    ):
        servers = disaggregation.Pair(prefill, decode)
        decode.watch()
        drafts = []
        for _ in range(2):
            answers = servers.tokens(PROMPTS, greedy(offload.NEW_TOKENS))
            assert_greedy(checkpoints.models[target], PROMPTS, answers, EXACT)
            drafts.append(decode.drafts())
            for engine in (prefill, decode):
                assert disaggregation.frees_its_blocks(engine)
                engine.on_workers(probe.poison_cache)
        assert prefill.counter("vllm:external_prefix_cache_hits") >= 512
    assert_same_drafts(*drafts, EXACT)


@nightly
def test_a_server(checkpoints):
    target = checkpoints.target("qwen3")
    prompts = random_prompts([380] * 3, seed=9)
    flags = dict(kv_offloading_size=0.05, num_gpu_blocks_override=6, kv_cache_memory_bytes=1 << 24)
    flags.update(SMALL, max_model_len=512, dtype="bfloat16")
    body = dict(max_tokens=4, temperature=0, logprobs=Answer.TOP, **Answer.API_OPTIONS)
    answers = []
    with serve(target, *flags_of(flags)) as server:
        for prompt in prompts * 2:  # The card has room for less than two.
            url = f"{server.url}/v1/completions"
            response = httpx.post(url, json=body | {"prompt": prompt}, timeout=300)
            answers.append(Answer.of_choice(response.raise_for_status().json()["choices"][0]))
        assert server.metrics()["vllm:external_prefix_cache_hits_total"] == 3 * 256
    # The token budget ends where the hit does, so both runs round alike.
    for cold, warm in zip(answers[:3], answers[3:], strict=True):
        assert cold == warm and cold.logprobs == warm.logprobs
