"""FP8 and FP4 releases in real engines, against the dequantisation of the tools that wrote them."""

import json

import pytest
import torch

from tests.support import deepseek_v4, hybrids, latent, media, noise, quantised, releases, routed
from tests.support.engine import EXACT, Engine, greedy
from tests.support.indexers import choices_in_prefill
from tests.support.noise import MOST_EXCESS
from tests.support.reference import assert_greedy, random_prompts, tolerance, worst_draft_error
from tests.support.speculative_options import V4_RELEASE
from tools.server import serve
from vllm_ascend.checkpoints.minifloats import ScaledMatrix

NIGHTLY = pytest.mark.nightly
# An indexer keeps every key of these, so that no swapped key adds to the noise.
PROMPTS = random_prompts([3, 5, 7, 9, 11, 12, 13] * 2)
OPTIONS = latent.few_graphs("FULL_AND_PIECEWISE") | dict(dtype="bfloat16")
# Each expert's matrices have two blocks each way, and one of them is cut short.
WIDE = dict(hidden_size=256, moe_intermediate_size=192)


def answers_of(engine):
    return engine.tokens(PROMPTS, greedy(10))


def judge_of(checkpoints, source, release, draft=None):
    model = checkpoints.models[source]
    return releases.Judge(release.reference(noise.with_draft(model, draft) if draft else model))


def assert_serves(engine, judge, has_draft):
    engine.watch()
    answers = engine.tokens(PROMPTS[:7], greedy(10))
    if has_draft:
        assert judge.draft_excess(engine.drafts()) <= MOST_EXCESS
    answers += engine.tokens(PROMPTS[7:], greedy(10))
    assert judge.logprob_excess(PROMPTS, answers) <= MOST_EXCESS


def reload(engine, folder):
    """Returns the number of weights that each rank has converted."""

    def reload_and_count(worker):
        counts = []
        read = ScaledMatrix.read

        def counting(matrix, box):
            weights = read(matrix, box)
            counts.append(weights.numel())
            return weights

        ScaledMatrix.read = counting
        try:
            worker.reload_weights(weights_path=folder)
        finally:
            ScaledMatrix.read = read
        return sum(counts)

    return engine.on_workers(reload_and_count)


def num_fp8_weights(folder):
    tensors = quantised._saved_tensors(folder).values()
    return sum(tensor.numel() for tensor in tensors if tensor.dtype == torch.float8_e4m3fn)


def deepseek_v3_2(checkpoints, folder):
    source = latent.write(checkpoints, "v3.2", **WIDE)
    release = releases.write(source, folder, releases.UE8M0)
    speculation, _ = routed.speculation(checkpoints, "mtp", source, tokens=2)
    judge = judge_of(checkpoints, source, release, latent.Mtp(checkpoints, source))
    return release.folder, speculation, judge


def test_deepseek_v3_2_with_its_indexer_and_mtp_layer(checkpoints, tmp_path):
    folder, speculation, judge = deepseek_v3_2(checkpoints, tmp_path / "release")

    def neighbours_scale(name, tensor):
        is_wrong = ".experts." in name and name.endswith("scale_inv")
        return tensor.roll(1, -1) if is_wrong else tensor

    with Engine(folder, speculative_config=speculation, **OPTIONS) as engine:
        assert_serves(engine, judge, has_draft=True)
        assert judge.choice_excess(choices_in_prefill(engine)) <= MOST_EXCESS
        wrong = releases.edited(folder, tmp_path / "wrong", neighbours_scale)
        # The target and the draft both read the whole checkpoint, and convert each weight once.
        assert reload(engine, wrong) == [num_fp8_weights(folder)]
        assert judge.logprob_excess(PROMPTS, answers_of(engine)) > MOST_EXCESS
        reload(engine, folder)
        assert judge.logprob_excess(PROMPTS, answers_of(engine)) <= MOST_EXCESS


def test_modelopts_nvfp4_and_swapped_nibbles(checkpoints, tmp_path):
    source = checkpoints.target("qwen3_moe")
    release = releases.write(source, tmp_path / "release", releases.MODELOPT)
    judge = judge_of(checkpoints, source, release)

    def swapped(name, tensor):
        is_wrong = ".experts." in name and tensor.dtype == torch.uint8
        return tensor << 4 | tensor >> 4 if is_wrong else tensor

    with Engine(release.folder, **OPTIONS) as engine:
        assert_serves(engine, judge, has_draft=False)
        reload(engine, releases.edited(release.folder, tmp_path / "wrong", swapped))
        assert judge.logprob_excess(PROMPTS, answers_of(engine)) > MOST_EXCESS


def deepseek_v4_with(checkpoints, folder, draft, **sizes):
    source = deepseek_v4.write(checkpoints, draft, **sizes)
    release = releases.write(source, folder, releases.DEEPSEEK_V4)
    judge = judge_of(checkpoints, source, release, checkpoints.models[source, draft].__self__)
    return release, deepseek_v4.speculation(draft), judge


def test_deepseek_v4_with_its_mtp_layer(checkpoints, tmp_path):
    release, speculation, judge = deepseek_v4_with(checkpoints, tmp_path / "release", "mtp")
    with Engine(release.folder, speculative_config=speculation, **OPTIONS) as engine:
        assert_serves(engine, judge, has_draft=True)


@NIGHTLY
def test_deepseek_v4_with_its_dspark(checkpoints, tmp_path):
    """Every expert is chosen. Otherwise a few flips in so few blocks would decide the quartiles."""
    release, speculation, judge = deepseek_v4_with(
        checkpoints, tmp_path / "release", "dspark", num_experts_per_tok=8
    )
    with Engine(release.folder, speculative_config=speculation | V4_RELEASE, **OPTIONS) as engine:
        assert_serves(engine, judge, has_draft=True)


@pytest.mark.parametrize(
    ("kind", "target_format", "draft_format"),
    [
        ("dflash", releases.QWEN, releases.FP8),
        pytest.param("dflash", releases.BY_CHANNEL, None, marks=NIGHTLY),
        pytest.param("eagle3", None, releases.BY_CHANNEL, marks=NIGHTLY),
        pytest.param("dspark", None, releases.FP8, marks=NIGHTLY),
    ],
)
def test_a_dense_target_and_its_draft(checkpoints, tmp_path, kind, target_format, draft_format):
    """With no experts nothing is rounded to int8, so the comparison is exact."""

    def released(source, format, name):
        if format is None:
            return source, checkpoints.models[source]
        release = releases.write(source, tmp_path / name, format)
        return release.folder, release.reference(checkpoints.models[source])

    source = checkpoints.target()
    speculation = checkpoints.speculation(kind, source)
    folder, target = released(source, target_format, "target")
    speculation["model"], draft = released(speculation["model"], draft_format, "draft")
    prompts = PROMPTS[3:5]
    with Engine(folder, speculative_config=speculation, max_num_seqs=2) as engine:
        engine.watch()
        assert_greedy(target, prompts, engine.tokens(prompts, greedy(8)), EXACT)
        assert worst_draft_error(draft, target, engine.drafts()) < 2 * tolerance(EXACT)


@NIGHTLY
@pytest.mark.parametrize("family", ["glm", "minimax", "qwen3_5_moe", "qwen3_vl_moe"])
def test_other_routed_families(checkpoints, tmp_path, family):
    draft = None
    if family == "glm":
        source, format = routed.write(checkpoints, family), releases.BY_CHANNEL
        draft = latent.Mtp(checkpoints, source)
    elif family == "minimax":
        source, format = routed.write(checkpoints, family), releases.MINIMAX
    elif family == "qwen3_5_moe":
        source, format = hybrids.write(checkpoints, family), releases.QWEN
        draft = checkpoints.models[source, "mtp"].__self__
    else:
        source, format = media.write(checkpoints, family, published=True), releases.FP8
    release = releases.write(source, tmp_path / "release", format, fused=family == "qwen3_vl_moe")
    speculation = routed.speculation(checkpoints, "mtp", source, tokens=2)[0] if draft else None
    with Engine(release.folder, speculative_config=speculation, **OPTIONS) as engine:
        assert_serves(engine, judge_of(checkpoints, source, release, draft), draft is not None)


@NIGHTLY
@pytest.mark.parametrize("by_expert", [False, True])
def test_deepseek_v3_2_on_two_ranks(checkpoints, tmp_path, by_expert):
    folder, speculation, judge = deepseek_v3_2(checkpoints, tmp_path / "release")
    options = OPTIONS | dict(tensor_parallel_size=2, enable_expert_parallel=by_expert)
    with Engine(folder, speculative_config=speculation, **options) as engine:
        assert_serves(engine, judge, has_draft=True)


@NIGHTLY
def test_a_pipelines_stage_converts_only_its_layers(checkpoints, tmp_path):
    source = checkpoints.target("qwen3_moe", num_hidden_layers=2)
    release = releases.write(source, tmp_path / "release", releases.FP8)
    with Engine(release.folder, pipeline_parallel_size=2, **OPTIONS) as engine:
        assert_serves(engine, judge_of(checkpoints, source, release), has_draft=False)
        assert reload(engine, release.folder) == [num_fp8_weights(release.folder) / 2] * 2


@NIGHTLY
def test_vllm_serve_says_once_what_it_converts(checkpoints, tmp_path):
    folder, speculation, _ = deepseek_v3_2(checkpoints, tmp_path / "release")
    files = sorted(tmp_path.rglob("*"))
    flags = ["--dtype", "bfloat16", "--max-model-len", "512", "--max-num-seqs", "2"]
    with serve(folder, *flags, "--speculative-config", json.dumps(speculation)) as server:
        assert server.log.count("routed experts to int8, and the rest to bfloat16") == 1
    assert sorted(tmp_path.rglob("*")) == files


@NIGHTLY
def test_dummy_weights(checkpoints, tmp_path):
    folder, speculation, _ = deepseek_v3_2(checkpoints, tmp_path / "release")
    with Engine(folder, speculative_config=speculation, load_format="dummy", **OPTIONS) as engine:
        (answer,) = engine.tokens(PROMPTS[:1], greedy(4))
    assert torch.tensor([list(step.values()) for step in answer.logprobs]).isfinite().all()
