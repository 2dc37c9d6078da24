"""Qwen4 against transformers, with contexts of up to ten times what its indexer keeps."""

import shutil

import pytest
import torch

from tests.e2e import test_images
from tests.e2e.test_endurance import churn, memory
from tests.e2e.test_four_bit import excess
from tests.e2e.test_hybrids import assert_drafts, assert_joining, start
from tests.e2e.test_planned_memory import assert_as_the_manual_says, compare
from tests.e2e.test_quantisation import reload
from tests.e2e.test_releases import judge_of
from tests.support import adapters, hybrids, media, probe, quantised, qwen4, releases, routed
from tests.support.checkpoints import EOS
from tests.support.engine import EXACT, greedy
from tests.support.noise import MOST_EXCESS, Judge
from tests.support.planning import Deployment
from tests.support.reference import assert_greedy, random_prompts
from tools.bench.steps import measure
from vllm_ascend.attention.pooled.pages import MAX_DRAFT_TOKENS

NIGHTLY = pytest.mark.nightly
TP2 = dict(tensor_parallel_size=2)
PP2 = dict(pipeline_parallel_size=2)
EP2 = dict(data_parallel_size=2, enable_expert_parallel=True)


@pytest.fixture(scope="module")
def served(checkpoints):
    """With MTP, and states for four requests but too few blocks for all to grow."""
    target = qwen4.write(checkpoints)
    speculation, reference = routed.speculation(checkpoints, "mtp", target)
    with start(target, speculation, num_gpu_blocks_override=58) as engine:
        yield checkpoints.models[target], reference, engine


def test_mtp_with_requests_joining_and_crossing_blocks(served):
    """Chunks and drafts end anywhere in a group, and a text's end falls within n-grams."""
    model, reference, engine = served
    prompts = random_prompts([121, 1, 250, 39, 2])
    prompts[0][-2] = prompts[3][-1] = prompts[2][100] = EOS
    steps, _ = assert_joining(model, engine, prompts)
    assert_drafts(reference, model, engine)
    assert any(mode == "FULL" and real < padded for mode, real, padded, _ in steps)
    assert probe.pads_a_prompt_in_pieces(steps, verify_len=4)
    assert engine.on_workers(probe.null_blocks_are_finite) == [True]
    accepted = engine.counter("vllm:spec_decode_num_accepted_tokens")
    assert 0 < accepted < engine.counter("vllm:spec_decode_num_draft_tokens")
    ((captured, planned),) = engine.on_workers(probe.captured_and_planned)
    assert captured == planned


def test_preemption_and_prefix_hits(served):
    model, reference, engine = served
    shared, *others = random_prompts([256, 98, 99, 101, 104, 9], seed=2)
    engine.drafts()
    assert_joining(model, engine, others[:4], tokens=44)
    assert engine.counter("vllm:num_preemptions") > 0
    _, cached = assert_joining(model, engine, [shared + others[0], shared + others[4]])
    assert cached
    assert_drafts(reference, model, engine, every=8)


@pytest.mark.software_npu
def test_one_group_fewer_would_show(served):
    """Each group repeats one token, so that its keys are alike."""
    model, _, engine = served
    prompts = [[token for token in prompt for _ in range(4)] for prompt in random_prompts([75, 9])]
    answers = engine.tokens(prompts, greedy(8))
    assert_greedy(model, prompts, answers, EXACT)
    fewer = qwen4.keeping(model, qwen4.TEXT["indexer_budget"] - 4)
    for prompt, answer in zip(prompts, answers, strict=True):
        with pytest.raises(AssertionError):
            assert_greedy(fewer, [prompt], [answer], EXACT)


@pytest.mark.software_npu
def test_a_step_reads_at_most_once_and_updates_no_task(served):
    step = served[2].call(measure, 2)
    print(step["blocking_reads"], step["task_updates"])
    assert step["blocking_reads"] <= 1 and step["task_updates"] == 0


def most_keys_read(llm, prompt):
    """By the software NPU's sparse operator, for one row."""
    from vllm_ascend.sim.ops import sparse

    attend, counts = sparse.attend_to_selected, []

    def counting(query, keys, selected, *others):
        counts.append((selected >= 0).sum(dim=1).max().item())
        return attend(query, keys, selected, *others)

    sparse.attend_to_selected = counting
    llm.generate({"prompt_token_ids": prompt}, greedy(4), use_tqdm=False)
    sparse.attend_to_selected = attend
    return max(counts)


@pytest.mark.software_npu
def test_a_row_reads_no_more_keys_at_ten_times_the_context(served):
    counts = [
        served[2].call(most_keys_read, prompt) for prompt in random_prompts([40, 400], seed=8)
    ]
    assert counts == [qwen4.TEXT["indexer_budget"] + 3] * 2


def peak_of_steps(llm):
    """The memory that a prompt and its decodes take, beyond what is held between steps."""
    (prompt,) = random_prompts([150])
    torch.npu.reset_peak_memory_stats()
    held = torch.npu.memory_allocated()
    llm.generate({"prompt_token_ids": prompt}, greedy(4), use_tqdm=False)
    return torch.npu.max_memory_allocated() - held


@NIGHTLY
def test_a_step_takes_no_more_memory_at_ten_times_the_longest_context(checkpoints):
    target, peaks = qwen4.write(checkpoints, has_tower=False), []
    for max_model_len in (1024, 10240):
        with start(target, mode="NONE", max_model_len=max_model_len) as engine:
            peaks.append(engine.call(peak_of_steps))
    print(peaks)
    assert peaks[0] == peaks[1] > 0


@NIGHTLY
def test_soak(served):
    model, reference, engine = served
    usage, ended = [], 0
    engine.drafts()
    for seed in range(3):
        finished, aborted, survivors = engine.call(churn, seed, 30)
        ended += finished + aborted
        assert_greedy(model, *zip(*survivors, strict=True), EXACT)
        assert_drafts(reference, model, engine, every=40)
        usage += engine.on_workers(memory)
    assert ended == 90 and usage[-1][0] - usage[1][0] < 1 << 20


@NIGHTLY
def test_images_and_video_with_mtp(checkpoints):
    """A pooled key turns by its first token's three positions, which chunks may part from it."""
    target = qwen4.write(checkpoints)
    speculation, reference = routed.speculation(checkpoints, "mtp", target)
    test_images.assert_serves(
        checkpoints, target, speculation, reference, max_num_batched_tokens=144
    )


@NIGHTLY
def test_the_text_model_with_ngram_and_hits_inside_a_block(checkpoints):
    target = qwen4.write(checkpoints, has_tower=False)
    model, speculation = checkpoints.models[target], checkpoints.speculation("ngram", target)
    first, second = random_prompts([70, 5])
    options = dict(prefix_match_unit=4, engram_config=dict(cpu_offload=True))
    with start(target, speculation, "FULL_DECODE_ONLY", **options) as engine:
        engine.tokens([first], greedy(1))
        _, cached = assert_joining(model, engine, [first + second, [7, 8, 9] * 20], tokens=8)
        assert cached % 128
        engine.on_workers(reload)
        assert_joining(model, engine, [second], tokens=4)


@NIGHTLY
def test_qwen4s_own_names_with_a_yarn_override_and_an_adapter(checkpoints, tmp_path):
    """The override is the official tutorial's. vLLM gives it to the target's config alone."""
    scaling = dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=128)
    rope = media.MROPE | hybrids.ROPE
    source = qwen4.write(checkpoints, max_position_embeddings=128, rope=tuple(scaling.items()))
    speculation, reference = routed.speculation(checkpoints, "mtp", source)
    target = shutil.copytree(source, tmp_path / "target")
    qwen4.edit_text_config(target, rope_parameters=rope, index_share_for_mtp_iteration=True)
    qwen4.name_as_qwen4(target)
    model, prompts = checkpoints.models[source], random_prompts([300, 43])
    overrides = {"text_config": {"rope_parameters": rope | scaling}}
    options = adapters.OPTIONS | dict(hf_overrides=overrides)
    with start(str(target), speculation, "FULL_DECODE_ONLY", **options) as engine:
        assert_joining(model, engine, prompts, tokens=8)
        assert_drafts(reference, model, engine)
        names = adapters.ATTENTION + ["in_proj_qkv", "in_proj_z", "out_proj"]
        chosen = [adapters.write(checkpoints, source, target_modules=names)] * 2
        adapters.assert_as_peft(prompts, chosen, adapters.tokens(engine, prompts, chosen))


@NIGHTLY
@pytest.mark.parametrize(
    ("options", "num_drafts"),
    [
        (TP2 | dict(enable_expert_parallel=True), MAX_DRAFT_TOKENS),
        (PP2, 3),
        (PP2 | dict(env={"VLLM_PP_LAYER_PARTITION": "1,2"}), 3),
    ],
    ids=["tensor, with the longest drafts", "pipeline", "a stage without attention"],
)
def test_two_ranks(checkpoints, options, num_drafts):
    target = qwen4.write(checkpoints)
    speculation, reference = routed.speculation(checkpoints, "mtp", target, num_drafts)
    prompts = random_prompts([170, 5, 1, 43])
    with start(target, speculation, **options) as engine:
        assert_joining(checkpoints.models[target], engine, prompts, tokens=8)
        assert_drafts(reference, checkpoints.models[target], engine)
        for captured, planned in engine.on_workers(probe.captured_and_planned):
            assert captured == planned


def table_rows(worker):
    model = worker.model_runner.get_model()
    (table,) = (layer for name, layer in model.named_modules() if name.endswith("ple_embedding"))
    return len(table.weight), table.total_rows


@NIGHTLY
@pytest.mark.parametrize("options", [EP2, EP2 | TP2], ids=["DP2 EP", "DP2 TP2 EP"])
def test_data_parallel_ranks_share_the_table_even_while_one_idles(checkpoints, options):
    target = qwen4.write(checkpoints)
    speculation, reference = routed.speculation(checkpoints, "mtp", target)
    model, (first, *others) = checkpoints.models[target], random_prompts([150, 6, 1, 51], seed=5)
    with start(target, speculation, **options) as engine:
        shares = engine.on_workers(table_rows)
        assert {rows * len(shares) for rows, _ in shares} == {total for _, total in shares}
        for prompts, ranks in [(others, [1, 1, 1]), ([first, others[0]], [0, 1])]:
            assert_greedy(model, prompts, engine.tokens(prompts, greedy(8), ranks), EXACT)
        assert_drafts(reference, model, engine)


def int8_layers(worker):
    models = worker.model_runner.get_model(), worker.model_runner.speculator.model
    return [
        {name.split(".")[-2] for name, w in model.named_parameters() if w.dtype == torch.int8}
        for model in models
    ]


@NIGHTLY
def test_w4a8c8_in_bf16_with_an_int8_table_and_mtp(checkpoints):
    """The indexer keeps every key here, so that no swapped group adds to the noise."""
    source = qwen4.write(checkpoints, indexer_budget=512)
    speculation, _ = routed.speculation(checkpoints, "mtp", source)
    target = quantised.modelslim(checkpoints, source, qwen4.RECIPE, dtype=torch.bfloat16)
    qwen4.with_int8_table(target)
    qwen4.mark_as_c8(target)
    with start(target, speculation | dict(method="qwen3_5_mtp"), dtype="bfloat16") as engine:
        ((of_target, of_draft),) = engine.on_workers(int8_layers)
        assert {"qkv_proj", "index_qk_proj"} <= of_target & of_draft
        assert "ple_embedding" in of_target
        assert excess(Judge(checkpoints.models[target], torch.bfloat16), engine) <= MOST_EXCESS


@NIGHTLY
def test_an_fp8_release_with_an_fp8_table_is_converted(checkpoints, tmp_path):
    source = qwen4.write(checkpoints, indexer_budget=512)
    left_out = r"^(?!.*(\.experts\.|self_attn\.[qkvo]_proj))"
    release = releases.write(source, tmp_path / "release", releases.QWEN, left_out)
    qwen4.with_fp8_table(release.folder)
    with start(release.folder, mode="NONE", dtype="bfloat16") as engine:
        assert excess(judge_of(checkpoints, source, release), engine) <= MOST_EXCESS


@NIGHTLY
def test_plan_foresees_its_memory(checkpoints):
    target = qwen4.write(checkpoints, has_tower=False)
    assert_as_the_manual_says(compare(Deployment(target, enforce_eager=True)))
