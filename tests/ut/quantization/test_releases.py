"""FP8 and FP4 releases through vLLM's real loaders, one rank at a time and with no engine."""

import re
import shlex
from pathlib import Path

import pytest
import torch

from tests.support import deepseek_v4, hybrids, latent, media, releases, routed
from tests.support.checkpoints import edit_config
from tests.support.manual import section
from tests.support.planning import run_plan, write_config
from tests.ut.cli.test_plan_latent import V3, share_of_a_rank
from tools.bench.conversion import load, rank_model

NIGHTLY = pytest.mark.nightly
# Several blocks each way, of which the last is cut short.
WIDE = dict(hidden_size=320, moe_intermediate_size=192)
HEADING = "FP8 and FP4 releases"
DOWN = "model.layers.1.mlp.experts.2.down_proj"


def qwen3_moe(checkpoints):
    return checkpoints.target("qwen3_moe", num_experts=8, num_attention_heads=8, **WIDE)


def case(name, source, format, marks=(), **options):
    return pytest.param(source, format, options, id=name, marks=marks)


CASES = [
    case("qwen3", lambda c: c.target(), releases.QWEN),
    case("qwen3-moe", qwen3_moe, releases.QWEN),
    case("by block", qwen3_moe, releases.BY_BLOCK),
    case("by channel", qwen3_moe, releases.BY_CHANNEL),
    case("by tensor", qwen3_moe, releases.BY_TENSOR),
    case("mxfp8", qwen3_moe, releases.MXFP8),
    case("mxfp4", qwen3_moe, releases.MXFP4),
    case("nvfp4", qwen3_moe, releases.NVFP4),
    case("modelopt", qwen3_moe, releases.MODELOPT),
    case("deepseek-v3", lambda c: latent.write(c, "v3"), releases.FP8),
    case("deepseek-v4", deepseek_v4.write, releases.DEEPSEEK_V4),
    case("minimax-m2", lambda c: routed.write(c, "minimax"), releases.MINIMAX),
    case("glm-4.5", lambda c: routed.write(c, "glm"), releases.BY_CHANNEL),
    case("qwen3.5-moe", lambda c: hybrids.write(c, "qwen3_5_moe"), releases.QWEN),
    case(
        "qwen3-vl-moe",
        lambda c: media.write(c, "qwen3_vl_moe", published=True),
        releases.FP8,
        fused=True,
    ),
    case(
        "qwen3-vl-moe of transformers",
        lambda c: media.write(c, "qwen3_vl_moe"),
        releases.FP8,
        NIGHTLY,
        fused=True,
    ),
    case("kimi-k2", lambda c: latent.write(c, "kimi"), releases.FP8, NIGHTLY),
    case("deepseek-v3.2", lambda c: latent.write(c, "v3.2"), releases.UE8M0, NIGHTLY),
    case("glm-5", lambda c: latent.write(c, "glm-5"), releases.MODELOPT, NIGHTLY),
    case("qwen3.5", lambda c: hybrids.write(c, "qwen3_5"), releases.QWEN, NIGHTLY),
    case("qwen3-next", lambda c: hybrids.write(c, "qwen3_next"), releases.QWEN, NIGHTLY),
    case("qwen3-vl", media.write, releases.FP8, NIGHTLY),
    case("llama", lambda c: c.target("llama"), releases.MODELOPT, NIGHTLY),
    case("phi-3", lambda c: c.target("phi3", pad_token_id=None), releases.BY_CHANNEL, NIGHTLY),
]


@pytest.fixture
def loaded(configure):
    def loaded(folder, rank=0, **options):
        """A rank's parameters, and its count of converted weights."""
        options |= dict(max_model_len=512, distributed_executor_backend="mp")
        config = configure(folder, use_tqdm_on_load=False, **options)
        assert config.cache_config.cache_dtype == "auto"
        with rank_model(config, rank) as model:
            counts = load(model, config)
        assert config.cache_config.cache_dtype == "auto"
        return dict(model.named_parameters()), counts

    return loaded


@pytest.fixture(scope="module")
def release(checkpoints, tmp_path_factory):
    return releases.write(
        qwen3_moe(checkpoints), tmp_path_factory.mktemp("fp8") / "m", releases.FP8
    )


def assert_holds(converted, plain):
    """Each weight is the dequantised one in bf16, or for an expert within half a step of it."""
    for name, expected in plain.items():
        found = converted[name]
        is_expert = name.endswith(("w13_weight", "w2_weight"))
        assert found.dtype == (torch.int8 if is_expert else expected.dtype), name
        allowed = expected.abs() * 2**-6  # compressed-tensors dequantises FP4 in bf16.
        if is_expert:
            steps = converted[f"{name}_scale"]
            assert (found.abs().amax(-1) >= 126).all(), name
            found = found * steps
            allowed = allowed + steps / 2
        assert ((found.float() - expected.float()).abs() <= allowed).all(), name


@pytest.mark.parametrize(("source", "format", "options"), CASES)
def test_a_release_loads_as_its_dequantised_copy(
    checkpoints, loaded, tmp_path, source, format, options
):
    release = releases.write(source(checkpoints), tmp_path / "m", format, **options)
    converted, counts = loaded(release.folder)
    assert counts
    assert_holds(converted, loaded(release.dequantised)[0])


@pytest.mark.parametrize("by_expert", [False, True])
@pytest.mark.parametrize("format", [releases.FP8, pytest.param(releases.MXFP4, marks=NIGHTLY)])
def test_each_of_eight_ranks_converts_an_eighth(checkpoints, loaded, tmp_path, format, by_expert):
    """A slice of 24 columns starts inside a block, and may end in the next."""
    release = releases.write(qwen3_moe(checkpoints), tmp_path / "m", format)
    options = dict(tensor_parallel_size=8, enable_expert_parallel=by_expert)
    for rank in range(8):
        converted, counts = loaded(release.folder, rank, **options)
        assert counts[192, 320] + counts[320, 192] == 3 * 8 * 3 * 192 * 320 / 8
        assert counts[512, 320] == counts[320, 512] == 3 * 512 * 320 / 8  # Q and the output.
        if rank == 5:
            assert_holds(converted, loaded(release.dequantised, rank, **options)[0])


def test_a_rank_converts_only_its_share_of_fused_experts(checkpoints, loaded, tmp_path):
    source = media.write(checkpoints, "qwen3_vl_moe", published=True)
    release = releases.write(source, tmp_path / "m", releases.FP8, fused=True)
    for by_expert in (False, True):
        options = dict(rank=1, tensor_parallel_size=2, enable_expert_parallel=by_expert)
        converted, counts = loaded(release.folder, **options)
        assert counts[4, 128, 192] + counts[4, 96, 128] == 3 * 4 * 3 * 96 * 128 / 2
        assert_holds(converted, loaded(release.dequantised, **options)[0])


@pytest.mark.parametrize(
    "options",
    [
        dict(safetensors_load_strategy="eager"),
        dict(safetensors_load_strategy="prefetch"),
        dict(shuffle_safetensors_files=True),
        dict(model_loader_extra_config=dict(enable_multithread_load=True)),
        dict(quantization="fp8"),
        # This skips other ranks' matrices, but not their scales.
        dict(enable_ep_weight_filter=True),
    ],
    ids=lambda options: next(iter(options)),
)
def test_other_ways_to_read_the_files(release, loaded, options):
    parallel = dict(tensor_parallel_size=2, enable_expert_parallel=True)
    converted, _ = loaded(release.folder, **parallel | options)
    assert_holds(converted, loaded(release.dequantised, **parallel)[0])


def with_scales(change):
    return lambda name, tensor: change(tensor) if name == f"{DOWN}.weight_scale_inv" else tensor


def test_the_check_sees_a_wrong_blocks_scale(release, loaded, tmp_path):
    wrong = releases.edited(release.folder, tmp_path / "m", with_scales(lambda s: s.roll(1, 1)))
    with pytest.raises(AssertionError, match="w2_weight"):
        assert_holds(loaded(wrong)[0], loaded(release.dequantised)[0])


def without(suffix):
    return lambda name, tensor: None if name == f"{DOWN}.{suffix}" else tensor


@pytest.mark.parametrize(
    ("format", "change", "sentence"),
    [
        (releases.FP8, without("weight_scale_inv"), f"{DOWN}.weight comes without its scales."),
        (releases.FP8, without("weight"), f"{DOWN}.weight_scale_inv comes without its matrix."),
        (releases.FP8, with_scales(torch.t), "the shape [2, 3], but its matrix needs [3, 2]."),
        (releases.FP8, lambda name, t: None if DOWN in name else t, f"It lacks {DOWN}.weight."),
        (
            releases.FP8,
            lambda name, t: t.bfloat16() if name == f"{DOWN}.weight" else t,
            "weight_scale_inv belongs to a matrix of torch.bfloat16",
        ),
        (
            releases.FP8,
            lambda name, t: t[:-1] if name == f"{DOWN}.weight" else t,
            "Its shape is [319, 192], and config.json gives [320, 192]",
        ),
        (releases.MODELOPT, without("weight_scale_2"), "without its weight_scale_2"),
    ],
)
def test_a_damaged_release_gets_a_sentence(checkpoints, loaded, tmp_path, format, change, sentence):
    release = releases.write(qwen3_moe(checkpoints), tmp_path / "whole", format)
    with pytest.raises(ValueError, match="does not fit the model") as error:
        loaded(releases.edited(release.folder, tmp_path / "damaged", change))
    assert sentence in str(error.value)


def test_fp8_tensors_that_the_configuration_does_not_declare(release, loaded, tmp_path):
    folder = releases.edited(
        release.folder, tmp_path / "m", lambda n, t: None if "scale" in n else t
    )
    edit_config(release.dequantised, Path(folder))
    with pytest.raises(ValueError, match="holds torch.float8_e4m3fn, which config.json"):
        loaded(folder)


def test_a_bf16_copy_that_kept_the_releases_configuration(release, loaded, tmp_path):
    folder = releases.edited(release.dequantised, tmp_path / "m", lambda _, t: t.bfloat16())
    edit_config(release.folder, Path(folder))
    assert_holds(loaded(folder)[0], loaded(release.dequantised)[0])


@pytest.mark.parametrize(
    "config",
    [
        releases.FP8_CONFIG | dict(modules_to_not_convert=["model.layers.1.block_sparse_moe"]),
        dict(quant_method="modelopt", quant_algo="NVFP4", ignore=["lm_head", "model.layers.1*"]),
    ],
)
def test_experts_that_a_release_left_out_stay_in_bf16(checkpoints, configure, tmp_path, config):
    folder = edit_config(routed.write(checkpoints, "minimax"), tmp_path, quantization_config=config)
    with rank_model(configure(folder, skip_tokenizer_init=True, max_model_len=512)) as model:
        dtypes = [
            weight.dtype for name, weight in model.named_parameters() if name.endswith("w2_weight")
        ]
    assert dtypes == [torch.int8, torch.bfloat16, torch.int8]


MODELOPT_NEW = dict(quant_method="modelopt", quant_algo="NVFP4", kv_cache_scheme=releases.FP8_CACHE)
MODELOPT_UNNAMED = dict(quant_algo="FP8", kv_cache_scheme="FP8", producer=dict(name="modelopt"))


@pytest.mark.parametrize(
    ("config", "flags"),
    [
        (releases.UE8M0_CONFIG, []),
        (releases.BY_TENSOR.config, []),
        (releases.MODELOPT.config, ["--quantization", "modelopt"]),
        (MODELOPT_NEW, ["--quantization", "modelopt_fp4"]),
        (MODELOPT_UNNAMED, ["--load-format", "dummy"]),
    ],
)
def test_plan_counts_the_converted_sizes(release, tmp_path, config, flags):
    folder = edit_config(release.dequantised, tmp_path, quantization_config=config)
    converted = run_plan(folder, "--card-gib", 61, "--dtype", "bfloat16", *flags)
    plain = run_plan(release.dequantised, "--card-gib", 61, "--dtype", "bfloat16")
    num_matrices = 3 * 8  # Of each of the three projections.
    saved = num_matrices * 3 * 192 * 320
    # Each row has a scale in fp32, and the down projection's operator takes a copy in bf16.
    scales = num_matrices * (2 * 192 * 4 + 320 * (4 + 2))
    difference = plain["memory"]["weights_gib"] - converted["memory"]["weights_gib"]
    assert difference * 2**30 == saved - scales


@pytest.mark.nightly
def test_the_manuals_command_fits_at_the_published_size(tmp_path):
    block = re.search(r"```sh\n(.*?)```", section("quantisation.md", HEADING), re.DOTALL)[1]
    _, _, name, *flags = shlex.split(block.replace("\\\n", ""))
    assert name == "deepseek-ai/DeepSeek-V3.2"
    model = write_config(tmp_path, "deepseek_v32", **V3)
    edit_config(tmp_path, tmp_path, quantization_config=releases.UE8M0_CONFIG)
    facts = run_plan(tmp_path, "--chip", "a3", "--skip-tokenizer-init", *flags)
    assert isinstance(facts, dict), facts
    sizes = {
        name: weight.numel() * (1 if ".experts." in name else 2)
        for name, weight in model.named_parameters()
    }
    expected = share_of_a_rank(sizes, tp=16, dp=1)
    assert facts["memory"]["weights_gib"] == pytest.approx(expected, rel=0.01)
    assert not facts["limits"]


@pytest.mark.parametrize(
    ("config", "flags", "cause"),
    [
        (releases.FP8_CONFIG | dict(fmt="e5m2"), [], "the quantization fp8 as e5m2"),
        (MODELOPT_NEW | dict(quant_algo="NVFP4_AWQ"), [], "the quantization modelopt as NVFP4_AWQ"),
        (None, ["--quantization", "fp8"], "was not saved with the quantization fp8"),
        (releases.FP8_CONFIG, ["--load-format", "sharded_state"], "sharded_state cannot convert"),
        (MODELOPT_NEW, ["--kv-cache-dtype", "fp8"], "--kv-cache-dtype fp8"),
    ],
)
def test_what_cannot_be_converted_is_refused(target, tmp_path, config, flags, cause):
    folder = edit_config(target, tmp_path, quantization_config=config) if config else target
    assert cause in run_plan(folder, "--card-gib", 61, *flags)
