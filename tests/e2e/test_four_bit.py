"""W4A8 and W4A16 experts, against the fake quantisation of the tools that write them."""

from pathlib import Path

import pytest
import torch

from tests.e2e.test_planned_memory import allocated
from tests.e2e.test_quantisation import errors_beside_modelslim, is_close, loading_peak, reload
from tests.support import deepseek_v4, four_bit, hybrids, latent, noise, probe, quantised, routed
from tests.support.engine import Engine, greedy
from tests.support.families import Rope
from tests.support.latent import few_graphs
from tests.support.marks import nightly
from tests.support.noise import MOST_EXCESS, Judge
from tests.support.planning import Deployment
from tests.support.quantised import DYNAMIC, FOUR_BIT, W4A8
from tests.support.reference import median_draft_error, random_prompts
from tools.bench.models import engine_options
from tools.bench.steps import measure

TP2 = dict(tensor_parallel_size=2)
DP2 = dict(data_parallel_size=2)
EXPERT_PARALLEL = dict(enable_expert_parallel=True)
GRAPHS = few_graphs("FULL_AND_PIECEWISE")
EXPERTS = {r"\.experts\.": W4A8}
PROMPTS = random_prompts(range(5, 33, 4))
WIDE = dict(moe_intermediate_size=128)  # Two ranks can share such an expert.


def in_each_layer(change):
    """A fault for `on_workers`. It changes weights in place, so that graphs see it."""

    @torch.inference_mode()
    def plant(worker):
        modules = worker.model_runner.get_model().modules()
        methods = ("W4A8MoEMethod", "W4A16MoEMethod")
        layers = [m for m in modules if type(getattr(m, "quant_method", None)).__name__ in methods]
        assert layers
        for layer in layers:
            change(layer)

    return plant


def drop_the_bias(layer):
    layer.w13_correction.zero_()
    layer.w2_correction.zero_()


def swap_nibbles(layer):
    weight = layer.w2_weight if hasattr(layer, "w2_weight") else layer.w2_weight_packed
    pairs = weight.data.view(torch.int8).cpu()
    weight.data.view(torch.int8).copy_((pairs << 4) | ((pairs >> 4) & 0x0F))


def take_the_next_groups_scale(layer):
    for scale in (layer.w13_weight_scale, layer.w2_weight_scale):
        scale.copy_(scale.roll(1, dims=1))


def excess(judge, engine):
    return judge.logprob_excess(PROMPTS, engine.tokens(PROMPTS, greedy(14)))


def test_modelslims_own_recipe_and_two_faults():
    options = dict(dtype="bfloat16", skip_tokenizer_init=True, enforce_eager=True)
    with Engine(FOUR_BIT, **options) as engine:
        errors = errors_beside_modelslim(engine, FOUR_BIT)
        assert is_close(errors, "bfloat16")
        for fault in (drop_the_bias, swap_nibbles):
            engine.on_workers(in_each_layer(fault))
            assert not is_close(errors_beside_modelslim(engine, FOUR_BIT), "bfloat16")
            engine.on_workers(reload)
            assert (errors_beside_modelslim(engine, FOUR_BIT) == errors).all()


@pytest.mark.software_npu
@pytest.mark.nightly
def test_a_w4a8_step_costs_the_host_what_a_bf16_one_does(tmp_path):
    def costs(kind):
        options = engine_options(tmp_path, kind, "dflash", layers=8, vocabulary=512)
        options.update(dtype="bfloat16", max_num_seqs=1, max_model_len=512)
        options.update(max_num_batched_tokens=64, kernel_config={"enable_jit_warmup": False})
        with Engine(**options) as engine:
            return engine.call(measure, 1)

    plain, four_bits = costs("MoE"), costs("MoE-W4A8")
    assert four_bits["launched"] == plain["launched"]
    assert four_bits["blocking_reads"] == plain["blocking_reads"] == 1
    assert (plain["layer_operators"], four_bits["layer_operators"]) == (15, 17)


def write_with_mtp(checkpoints, family):
    """Returns a W4A8 folder, whose other layers follow the family's W8A8 recipe."""
    if family == "v4":
        source = deepseek_v4.write(checkpoints, "mtp")
        draft = checkpoints.models[source, "mtp"].__self__
        recipe = deepseek_v4.RECIPE
    elif family.startswith("qwen3"):
        source = hybrids.write(checkpoints, family)
        draft = checkpoints.models[source, "mtp"].__self__
        recipe = {r"self_attn\.[qkv]_proj": DYNAMIC}
    elif family == "glm":
        source = routed.write(checkpoints, family)
        draft = latent.Mtp(checkpoints, source)
        recipe = {r"self_attn|mlp.*_proj": DYNAMIC}
    else:
        # An indexer then keeps every key, so that no swapped key adds to the noise.
        sizes = {"index_topk": 48} if family in ("glm-5", "v3.2") else {}
        source = latent.write(checkpoints, family, **sizes, **WIDE)
        draft = latent.Mtp(checkpoints, source)
        recipe = latent.RECIPE
    return noise.write_w8a8(checkpoints, source, draft, EXPERTS | recipe, torch.bfloat16)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("v3", {}),
        nightly("v4", {}),
        nightly("qwen3_5_moe", {}),
        nightly("glm", DP2 | EXPERT_PARALLEL),
        nightly("glm-5", TP2),
        nightly("qwen3_next", {}),
        nightly("v3.2", {}),
        nightly("glm-flash", {}),
    ],
)
def test_w4a8_with_its_mtp_layer(checkpoints, family, options):
    target = write_with_mtp(checkpoints, family)
    judge = Judge(checkpoints.models[target], torch.bfloat16)
    speculation = dict(method="mtp", num_speculative_tokens=2, draft_sample_method="probabilistic")
    options = options | GRAPHS | dict(dtype="bfloat16", speculative_config=speculation)
    if family == "qwen3_5_moe":
        options.update(language_model_only=True)
    with Engine(target, **options) as engine:
        engine.watch()
        engine.on_workers(probe.watch_dispatch)
        assert excess(judge, engine) <= MOST_EXCESS
        assert "FULL" in {step[0] for step in engine.on_workers(probe.take_steps)[0]}
        assert judge.draft_excess(engine.drafts()) <= MOST_EXCESS
        engine.on_workers(in_each_layer(swap_nibbles))
        assert excess(judge, engine) > MOST_EXCESS
        engine.on_workers(reload)  # The graphs must see the new weights.
        assert excess(judge, engine) <= MOST_EXCESS


@pytest.mark.nightly
def test_a_rotated_glm_5_in_w4a8_with_its_mtp_layer(checkpoints):
    """Every expert and key is chosen, so that the errors are those of rounding alone."""
    sizes = dict(index_topk=48, n_routed_experts=4, num_experts_per_tok=4)
    source = latent.write(checkpoints, "glm-5", **sizes, **WIDE)
    target = four_bit.rotated_w4a8(checkpoints, source)
    speculation, _ = routed.speculation(checkpoints, "mtp", source, tokens=2)
    with Engine(target, dtype="bfloat16", speculative_config=speculation, **GRAPHS) as engine:
        engine.watch()
        answers = engine.tokens(PROMPTS, greedy(14))
        drafts = engine.drafts()

    def errors_beside(folder):
        model = checkpoints.models[folder]
        median, _ = quantised.logprob_errors(model, PROMPTS, answers)
        return median, median_draft_error(checkpoints.models[folder, "mtp"], model, drafts)

    errors, beside_unrounded = errors_beside(target), errors_beside(source)
    print(f"Errors: {errors}. Beside experts that are not rounded: {beside_unrounded}.")
    assert max(errors) < 0.3
    assert all(2 * ours < other for ours, other in zip(errors, beside_unrounded, strict=True))


@pytest.mark.nightly
@pytest.mark.parametrize(
    ("family", "dtype", "options"),
    [
        ("minimax", "float16", {}),
        ("v2-lite", "bfloat16", {}),
        ("kimi", "bfloat16", dict(language_model_only=True)),
    ],
)
def test_w4a8_without_a_draft(checkpoints, family, dtype, options):
    if family == "minimax":
        source, recipe = routed.write(checkpoints, family), routed.RECIPES[family]
    else:
        source, recipe = latent.write(checkpoints, family, **WIDE), latent.RECIPE
    target = quantised.modelslim(checkpoints, source, EXPERTS | recipe, dtype=getattr(torch, dtype))
    if family == "kimi":
        four_bit.as_kimi_k25(target)
    with Engine(target, dtype=dtype, **options, **GRAPHS) as engine:
        assert (
            excess(Judge(checkpoints.models[target], getattr(torch, dtype)), engine) <= MOST_EXCESS
        )


@pytest.mark.parametrize(
    "options", [{}, pytest.param(TP2 | EXPERT_PARALLEL, marks=pytest.mark.nightly)]
)
def test_kimi_k25_as_it_is_released_with_eagle3(checkpoints, options):
    source = latent.write(checkpoints, "kimi")
    target = four_bit.as_kimi_k25(four_bit.packed(checkpoints, source))
    judge = Judge(checkpoints.models[target], torch.bfloat16)
    # Its drafts are Llama layers with DeepSeek's YaRN, whose two scales cancel.
    draft = checkpoints.draft(
        "eagle3", source, rope_parameters=Rope(latent.YARN), max_position_embeddings=5120
    )
    speculation = checkpoints.speculation("eagle3", source, model=draft)
    options = options | GRAPHS | dict(speculative_config=speculation, language_model_only=True)
    with Engine(target, dtype="auto", **options) as engine:
        engine.watch()
        assert excess(judge, engine) <= MOST_EXCESS
        models = checkpoints.models[draft], checkpoints.models[target]
        assert median_draft_error(*models, engine.drafts()) < 0.3
        for fault in (swap_nibbles, take_the_next_groups_scale):
            engine.on_workers(in_each_layer(fault))
            assert excess(judge, engine) > MOST_EXCESS
            engine.on_workers(reload)
        assert excess(judge, engine) <= MOST_EXCESS


@pytest.mark.nightly
def test_w4a16_in_fp16_with_each_expert_on_two_ranks(checkpoints):
    source = checkpoints.target("qwen3_moe", **WIDE)
    target = four_bit.packed(checkpoints, source, group_size=64, dtype=torch.float16)
    with Engine(target, dtype="float16", **TP2, **GRAPHS) as engine:
        assert excess(Judge(checkpoints.models[target], torch.float16), engine) <= MOST_EXCESS


@pytest.mark.nightly
@pytest.mark.parametrize("scheme", ["W4A8", "W4A16"])
def test_memory_beside_the_checkpoint_and_the_plan(checkpoints, scheme):
    """With eight of Qwen3-30B-A3B's experts in each layer, and little else."""
    num_layers = 3
    source = checkpoints.target(
        "qwen3_moe",
        hidden_size=2048,
        moe_intermediate_size=768,
        num_experts=8,
        num_hidden_layers=num_layers,
        max_position_embeddings=512,
    )
    if scheme == "W4A8":
        target = quantised.modelslim(checkpoints, source, EXPERTS, dtype=torch.bfloat16)
    else:
        target = four_bit.packed(checkpoints, source)
    saved = sum(file.stat().st_size for file in Path(target).glob("*.safetensors"))
    deployment = Deployment(target, gib=2, max_num_seqs=2)
    planned = deployment.plan()["memory"]
    with deployment.start() as engine:
        (taken,) = engine.on_workers(allocated)
        ((held, peak),) = engine.on_workers(loading_peak)
    taken["weights"] = taken.pop("models")
    ratios = {name: planned[f"{name}_gib"] * 2**30 / size for name, size in taken.items()}
    print(f"Of the checkpoint: held {held / saved}, peak {peak / saved}. Planned: {ratios}")
    assert held <= 1.02 * saved
    assert peak <= 1.02 * saved + saved / num_layers
    assert ratios["weights"] == pytest.approx(1, rel=0.01)
    assert 0.95 < ratios["activations"] < 1.2 and 0.95 < ratios["graphs"] < 1.3
