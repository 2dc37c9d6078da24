"""Adapters give `peft`'s log-probabilities, or get a sentence."""

import functools
import os
import shutil
from pathlib import Path

import httpx
import pytest
import torch
from safetensors.torch import load_file, save_file
from vllm.lora.request import LoRARequest

from tests.support import adapters, families, hybrids, latent, lookup, pooling, probe, quantised
from tests.support.adapters import ATTENTION, MLP, OPTIONS, assert_as_peft, in_turn
from tests.support.disaggregation import answers_in, finish, needs_mooncake, pair  # noqa: F401
from tests.support.engine import EXACT, Engine, greedy
from tests.support.planning import Deployment, flags_of
from tests.support.reference import Answer, random_prompts, tolerance, worst_draft_error
from tools.bench.steps import measure
from tools.server import serve

nightly = pytest.mark.nightly
FEW_GRAPHS = latent.few_graphs("FULL_AND_PIECEWISE")
LATENT = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"]
DELTA = ["in_proj_qkvz", "in_proj_ba", "out_proj"]
SHARED = [f"shared_expert.{name}" for name in MLP]
PATTERNS = dict(r=4, rank_pattern={"k_proj": 8, "1.mlp.up_proj": 2}, alpha_pattern={"v_proj": 3})


@pytest.fixture(scope="module")
def target(checkpoints):
    return checkpoints.target("qwen3")


@pytest.fixture(scope="module")
def write(checkpoints, target):
    return functools.partial(adapters.write, checkpoints, target)


@pytest.fixture(scope="module")
def engine(checkpoints, target):
    speculation = checkpoints.speculation("dflash", target)
    with Engine(target, speculative_config=speculation, **OPTIONS, **FEW_GRAPHS) as engine:
        engine.watch()
        engine.on_workers(probe.watch_dispatch)
        yield engine


def assert_drafts_follow(engine, draft, prompts, chosen):
    """The draft reads the adapted target's states, and has no adapter itself."""
    drafts = engine.drafts()
    for prompt, adapter in zip(prompts, chosen, strict=True):
        own = {key: it for key, it in drafts.items() if list(key[: len(prompt)]) == prompt}
        model = adapter.model.get_base_model() if adapter.request else adapter.model
        assert worst_draft_error(draft, model, own) < tolerance(EXACT)


def test_more_adapters_than_slots_beside_the_plain_model(
    checkpoints, target, engine, write, prompts
):
    served = [
        write(),
        adapters.plain(checkpoints, target),
        write(use_rslora=True, dtype=torch.bfloat16, safetensors=False, **PATTERNS),
        write(target_modules=["v_proj", "up_proj"], layers_to_transform=[0, 2]),
    ]
    chosen = in_turn(served, prompts)
    assert_as_peft(prompts, chosen, adapters.tokens(engine, prompts, chosen))
    draft = checkpoints.models[checkpoints.draft("dflash", target)]
    assert_drafts_follow(engine, draft, prompts[:3], chosen[:3])
    # Then the graphs without adapters, whose slots are still full.
    for batch in (served[:2], served[1:2]):
        short = random_prompts([9, 20], seed=len(batch))[: len(batch)]
        assert_as_peft(short, batch, adapters.tokens(engine, short, batch))
    (steps,) = engine.on_workers(probe.take_steps)
    padded_modes = {mode for mode, real, padded, _ in steps if real < padded}
    assert padded_modes == {"FULL", "PIECEWISE"} and "NONE" in {mode for mode, *_ in steps}
    ((captured, planned),) = engine.on_workers(probe.captured_and_planned)
    assert captured == planned


def test_the_prefix_cache_keeps_adapters_and_their_versions_apart(
    checkpoints, target, engine, write, tmp_path
):
    prompts = random_prompts([140], seed=5)

    def hits(adapter):
        before = engine.counter("vllm:prefix_cache_hits")
        assert_as_peft(prompts, [adapter], adapters.tokens(engine, prompts, [adapter], greedy(2)))
        return engine.counter("vllm:prefix_cache_hits") - before

    first = write(folder=tmp_path)
    assert [hits(it) for it in (adapters.plain(checkpoints, target), first, first)] == [0, 0, 128]
    retrained = write(folder=tmp_path)
    name, number = first.request.name, first.request.lora_int_id
    adapters.load(engine, LoRARequest(name, number, str(tmp_path), load_inplace=True))
    retrained.request = first.request
    assert hits(retrained) == 0


def spoil(model):
    next(weight for name, weight in model.named_parameters() if "lora_B" in name)[0] = torch.inf


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("options", "words"),
    [
        (dict(r=16), "rank 16 is greater than max_lora_rank 8"),
        (dict(rank_pattern={"o_proj": 32}), "rank 32 is greater"),
        (dict(use_dora=True), "DoRA"),
        (dict(bias="all"), "bias is not supported"),
        (dict(lora_bias=True), "lora_bias"),
        (dict(modules_to_save=["norm"]), "modules_to_save"),
        (dict(init_lora_weights="pissa"), "init_lora_weights='pissa'"),
        (dict(trainable_token_indices=[1]), "more than pairs .*trainable_tokens"),
        (dict(target_modules=["embed_tokens"]), "more than pairs .*embed_tokens"),
        (dict(target_modules=["lm_head"]), "lm_head.*merge_and_unload"),
        (dict(edit=spoil), "not finite"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_a_sentence_for_what_peft_can_also_save(engine, write, options, words):
    with pytest.raises(RuntimeError, match=f"cannot be served\\. .*{words}"):
        adapters.load(engine, write(**options).request)


def test_a_sentence_for_other_models_and_damage_and_the_engine_lives(checkpoints, engine, write):
    def refusal(adapter):
        with pytest.raises(RuntimeError, match="cannot be served") as error:
            adapters.load(engine, adapter.request)
        return str(error.value)

    narrow = checkpoints.target("qwen3", intermediate_size=64)
    assert "Check which model it was trained on" in refusal(adapters.write(checkpoints, narrow))
    deep = checkpoints.target("qwen3", num_hidden_layers=4)
    assert "layers.3.mlp.down_proj" in refusal(adapters.write(checkpoints, deep))
    damaged = write()
    file = Path(damaged.request.path, "adapter_model.safetensors")
    save_file(dict(list(load_file(file).items())[1:]), file)
    assert "lacks lora_A or lora_B" in refusal(damaged)
    file.write_bytes(file.read_bytes()[:-100])
    assert "header" in refusal(damaged)
    chosen, prompts = [write()], random_prompts([6], seed=6)
    assert_as_peft(prompts, chosen, adapters.tokens(engine, prompts, chosen, greedy(2)))


@pytest.mark.software_npu
def test_w8a8_in_bf16_loses_its_fusions_only_in_steps_with_adapters(checkpoints, target, prompts):
    types = {"self_attn": quantised.STATIC, "mlp": quantised.DYNAMIC}
    target = quantised.modelslim(checkpoints, target, types, dtype=torch.bfloat16)
    served = [adapters.write(checkpoints, target), adapters.plain(checkpoints, target)]
    chosen, request = in_turn(served, prompts), served[0].request
    options = dict(dtype="bfloat16", **latent.few_graphs("FULL_DECODE_ONLY"))
    with Engine(target, **OPTIONS, **options) as engine:
        answers = adapters.tokens(engine, prompts, chosen)
        adapted = engine.call(functools.partial(measure, lora_request=request), 2)
        plain = engine.call(measure, 2)
    errors = [quantised.logprob_errors(it.model, prompts[::2], answers[::2]) for it in served]
    plain_errors = quantised.logprob_errors(served[1].model, prompts[1::2], answers[1::2])
    # test_quantisation.py's limits for bf16. The plain model must be far outside them.
    assert (errors[0] < (0.3, 1.0)).all() and (plain_errors < (0.3, 1.0)).all()
    assert errors[1][0] > 1
    # Four linear layers take three operators each, and three fusions come apart.
    assert adapted["layer_operators"] == plain["layer_operators"] + 4 * 3 + 3
    assert plain["blocking_reads"] == adapted["blocking_reads"] == 0


@nightly
@pytest.mark.software_npu
def test_a_batch_without_adapters_costs_what_it_would_without_lora(checkpoints, target, write):
    request = write().request
    speculation = checkpoints.speculation("dflash", target, draft_sample_method="greedy")
    options = dict(dtype="bfloat16", speculative_config=speculation, **FEW_GRAPHS)
    with Engine(target, **options) as engine:
        usual = engine.call(measure, 5)
    with Engine(target, **OPTIONS, **options) as engine:
        adapted = engine.call(functools.partial(measure, lora_request=request), 5)
        plain = engine.call(measure, 5)
    counts = ("launches", "uploads", "task_updates", "blocking_reads", "idle_reads")
    assert all(usual[name] == plain[name] == adapted[name] for name in counts)
    assert usual["layer_operators"] == plain["layer_operators"] == adapted["layer_operators"] - 12


def assert_serves(engine, checkpoints, target, prompts, draft=None, **options):
    """Two adapters and the plain model in one batch."""
    served = [adapters.write(checkpoints, target, r=rank, **options) for rank in (8, 3)]
    prompts = prompts[:4]
    chosen = in_turn([*served, adapters.plain(checkpoints, target)], prompts)
    engine.watch()
    assert_as_peft(prompts, chosen, adapters.tokens(engine, prompts, chosen))
    if draft:
        assert_drafts_follow(engine, draft, prompts[:2], chosen[:2])
    for captured, planned in engine.on_workers(probe.captured_and_planned):
        assert captured == planned


@nightly
@pytest.mark.parametrize(
    ("family", "draft", "options"),
    [
        # Its one head of keys is on both ranks, and its queries, keys and values have a bias.
        ("qwen2", "eagle3", dict(tensor_parallel_size=2)),
        ("phi3", "dspark", dict(tensor_parallel_size=2)),  # It saves fused layers.
        ("glm4", "dflash2", {}),
        ("llama", "ngram", dict(pipeline_parallel_size=2)),
        ("mistral", None, dict(model_impl="transformers")),
    ],
)
def test_families_drafts_and_ranks(checkpoints, prompts, family, draft, options):
    heads = dict(num_attention_heads=2, num_key_value_heads=2 if family == "phi3" else 1)
    target = families.write(checkpoints, family, heads)
    speculation = draft and checkpoints.speculation(draft, target)
    model = checkpoints.models[speculation["model"]] if draft in ("eagle3", "dspark") else None
    with Engine(target, speculative_config=speculation, **OPTIONS, **FEW_GRAPHS, **options) as it:
        assert_serves(it, checkpoints, target, prompts, model, target_modules="all-linear")


@nightly
def test_lookup_a_reload_and_some_layers_only(checkpoints, target, write, prompts):
    speculation = lookup.with_lookup(checkpoints.speculation("dflash", target), 5)
    options = dict(speculative_config=speculation, lora_target_modules=["q_proj", "down_proj"])
    with Engine(target, **OPTIONS, **options, **FEW_GRAPHS) as engine:
        with pytest.raises(RuntimeError, match="--lora-target-modules leaves out: .*gate_proj"):
            adapters.load(engine, write().request)
        engine.on_workers(lambda worker: worker.reload_weights())
        assert_serves(engine, checkpoints, target, prompts, target_modules=["q_proj", "down_proj"])


@nightly
@pytest.mark.parametrize("kind", ["qwen3_5", "qwen3_next"])
def test_a_hybrid_on_two_ranks_beside_mtp(checkpoints, prompts, kind):
    target = hybrids.write(checkpoints, kind)
    names = "all-linear"  # Its tower's pairs are saved too, and are zero.
    if kind == "qwen3_next":
        names = ATTENTION + DELTA + SHARED
    speculation = dict(method="mtp", num_speculative_tokens=2, draft_sample_method="probabilistic")
    options = dict(speculative_config=speculation, tensor_parallel_size=2, **FEW_GRAPHS)
    with Engine(target, **OPTIONS, **options) as engine:
        assert_serves(engine, checkpoints, target, prompts, target_modules=names)


@nightly
def test_an_embedding_model(checkpoints, target, write, prompts):
    adapter = write()
    file = Path(adapter.request.path, "adapter_model.safetensors")
    # Such an adapter is trained on the bare decoder.
    save_file({k.replace(".model.layers", ".layers"): v for k, v in load_file(file).items()}, file)
    inputs = [{"prompt_token_ids": prompts[3]}] * 2
    requests = [adapter.request, None]
    with Engine(pooling.embedder(checkpoints, target), **OPTIONS, max_num_batched_tokens=64) as it:
        outputs = it.call(lambda llm: llm.embed(inputs, lora_request=requests, use_tqdm=False))
    models = adapter.model.get_base_model(), checkpoints.models[target]
    expected = torch.cat([pooling.embeddings(model, [prompts[3]]) for model in models])
    assert expected[0] @ expected[1] < 0.99
    pooling.assert_equal([torch.tensor(output.outputs.embedding) for output in outputs], expected)


@nightly
def test_latent_attention_beside_mtp(checkpoints, prompts):
    target = latent.write(checkpoints, "v3")
    speculation = dict(method="mtp", num_speculative_tokens=2, draft_sample_method="probabilistic")
    options = dict(speculative_config=speculation, tensor_parallel_size=2, **FEW_GRAPHS)
    with Engine(target, **OPTIONS, **options) as engine:
        for names, words in [(["kv_b_proj"], "self_attn.kv_b_proj"), (MLP, "mlp.experts")]:
            adapter = adapters.write(checkpoints, target, r=4, target_modules=names)
            with pytest.raises(RuntimeError, match=f"take no adapter on Ascend: .*{words}"):
                adapters.load(engine, adapter.request)
        assert_serves(engine, checkpoints, target, prompts, target_modules=LATENT)


@nightly
def test_data_parallel_experts_with_an_idle_rank(checkpoints, prompts):
    target = checkpoints.target("qwen3_moe")
    served = [adapters.write(checkpoints, target, target_modules=ATTENTION) for _ in range(2)]
    served.append(adapters.plain(checkpoints, target))
    options = dict(data_parallel_size=2, enable_expert_parallel=True, **FEW_GRAPHS)

    def watch_graphs(worker):
        manager = worker.model_runner.cudagraph_manager
        run, worker.seen_graphs = manager.run_fullgraph, set()
        manager.run_fullgraph = lambda it: (worker.seen_graphs.add(it.num_active_loras), run(it))[1]

    with Engine(target, **OPTIONS, **options) as engine:
        engine.on_workers(watch_graphs)
        answers = adapters.tokens_on_ranks(engine, prompts[:3], served, ranks=[0, 0, 0])
        busy, idle = engine.on_workers(lambda worker: worker.seen_graphs)
        answers += adapters.tokens_on_ranks(engine, prompts[3:], served, ranks=[1, 1, 0])
    assert any(busy) and idle == {0}
    assert_as_peft(prompts, served * 2, answers)


@nightly
def test_sequence_parallelism_serves_attention_and_not_shared_experts(checkpoints, prompts):
    target = hybrids.write(checkpoints, "qwen3_next")
    write = functools.partial(adapters.write, checkpoints, target)
    served = [write(target_modules=ATTENTION + DELTA), adapters.plain(checkpoints, target)]
    shared = write(target_modules=SHARED).request
    ranks = dict(data_parallel_size=2, tensor_parallel_size=2, enable_expert_parallel=True)
    with Engine(target, enforce_eager=True, **OPTIONS, **ranks) as engine:
        with pytest.raises(RuntimeError, match="take no adapter on Ascend: .*shared_expert"):
            engine.call_async(lambda llm: llm.add_lora(shared))
        answers = adapters.tokens_on_ranks(engine, prompts[:2], served, ranks=[0, 0])
    assert_as_peft(prompts[:2], served, answers)


@nightly
@pytest.mark.software_npu
def test_the_plan_counts_the_slots_that_an_engine_holds(target):
    deployment = Deployment(
        target, enforce_eager=True, max_num_batched_tokens=32, **OPTIONS | dict(max_lora_rank=256)
    )
    memory = deployment.plan()["memory"]
    with deployment.start() as engine:
        (held,) = engine.on_workers(lambda worker: worker.model_runner.model_memory_usage)
    assert memory["adapters"]["slots_gib"] > 0.5 * memory["weights_gib"]
    assert memory["weights_gib"] * 2**30 == pytest.approx(held, rel=0.01)


@nightly
@pytest.mark.usefixtures("needs_mooncake")
def test_a_decode_server_takes_only_blocks_of_the_same_adapter(target, write, prompts, tmp_path):
    adapter, other = write(), write()
    shutil.copytree(adapter.request.path, tmp_path, dirs_exist_ok=True)
    its_copy = LoRARequest("copy", adapter.request.lora_int_id, str(tmp_path))

    def ask(engine, params, transfer, request):
        return engine.call_async(
            lambda llm: finish(llm, prompts[3], params, transfer, lora_request=request)
        )

    with pair(target, enforce_eager=True, **OPTIONS) as servers:
        outcomes = []
        for request in (other.request, None, its_copy):
            held = ask(servers.prefill, greedy(1), {"do_remote_decode": True}, adapter.request)
            outcomes.append(ask(servers.decode, greedy(6), held.kv_transfer_params, request))
    assert all("or used different adapters" in outcome for outcome in outcomes[:2])
    assert_as_peft([prompts[3]], [adapter], answers_in(outcomes[2:]))


@nightly
def test_through_vllm_serve(checkpoints, target, write, tmp_path):
    first, second, third = write(), write(**PATTERNS), write()
    (prompt,) = random_prompts([140])
    flags = flags_of(OPTIONS | FEW_GRAPHS | dict(kv_cache_memory_bytes=64 << 20, dtype="bfloat16"))
    env = os.environ | {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    with serve(target, *flags, "--lora-modules", f"first={first.request.path}", env=env) as server:

        def post(path, **body):
            return httpx.post(f"{server.url}/v1/{path}", json=body, timeout=600)

        def ask(name):
            scored = dict(temperature=0, logprobs=Answer.TOP, ignore_eos=True) | Answer.API_OPTIONS
            return post("completions", model=name, prompt=prompt, max_tokens=12, **scored)

        def assert_answers(name, adapter):
            answer = Answer.of_choice(ask(name).raise_for_status().json()["choices"][0])
            assert_as_peft([prompt], [adapter], [answer], exact=False)

        def load(name, folder):
            return post("load_lora_adapter", lora_name=name, lora_path=str(folder))

        assert load("second", second.request.path).is_success
        refusal = load("wide", write(r=16).request.path)
        assert not refusal.is_success and "greater than max_lora_rank 8" in refusal.text
        assert load("absent", tmp_path / "absent").status_code == 404
        assert_answers("first", first)
        assert_answers("second", second)
        assert_answers(target, adapters.plain(checkpoints, target))

        assert post("unload_lora_adapter", lora_name="second").is_success
        assert ask("second").status_code == 404
        retrained = write(folder=second.request.path)
        assert load("second", second.request.path).is_success
        assert_answers("second", retrained)

        # The first has been evicted from the host by now.
        assert load("third", third.request.path).is_success
        shutil.rmtree(first.request.path)
        gone = ask("first")
        assert not gone.is_success and "have changed or gone" in gone.text
        assert_answers("third", third)
