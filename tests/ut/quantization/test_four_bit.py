"""What four-bit checkpoints are refused for, and the judges of the operator's int4 forms."""

import json
from pathlib import Path

import pytest
import torch
import torch_npu
from safetensors.torch import load_file, save_file
from transformers import LlamaConfig

from tests.support import four_bit, moonvit
from tests.support.checkpoints import edit_config
from tests.support.faults import wrapped
from tests.support.manual import serve_commands
from tests.support.planning import run_plan, write_config
from tests.support.quantised import FOUR_BIT, W4A8
from tests.ut.cli import test_plan_latent
from tests.ut.quantization.test_refusals import EXPERT, KEYS, described
from vllm_ascend.cli.check import probes
from vllm_ascend.cli.check.probes.experts import W4A8Experts
from vllm_ascend.ops.moe.experts import GROUPING
from vllm_ascend.quantization import w4a8
from vllm_ascend.sim.ops import int4


def plan(folder, *flags):
    return run_plan(folder, "--card-gib", 61, "--skip-tokenizer-init", *flags)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({f"{KEYS}.weight": W4A8}, f"{W4A8} outside its routed experts"),
        ({"version": None}, "another packing than that of ModelSlim's version 1.0.0"),
        ({"group_size": 256}, "per-group weights"),
    ],
)
def test_a_w4a8_description(tmp_path, changes, cause):
    refusal = plan(described(FOUR_BIT, tmp_path, changes))
    assert cause in refusal and "W4A8_DYNAMIC experts" in refusal


def test_one_value_in_each_byte(tmp_path):
    (file,) = Path(folder := described(FOUR_BIT, tmp_path, {})).glob("*.safetensors")
    unpacked = torch.ones(128, 128, dtype=torch.int8)
    save_file(load_file(file) | {f"{EXPERT}.weight": unpacked}, file)
    assert "has 128 rows for 128 channels" in plan(folder)


def test_a_width_that_a_rank_cannot_hold():
    refusal = plan(FOUR_BIT, "-tp", 2, "-dp", 2)
    assert "Each of 4 ranks would hold 32 of an expert's 128 columns" in refusal
    assert "--enable-expert-parallel" in refusal and "--data-parallel-size 2." in refusal
    assert isinstance(plan(FOUR_BIT, "-tp", 2, "-dp", 2, "--enable-expert-parallel"), dict)


@pytest.mark.parametrize(
    ("width", "cause"), [(96, "only multiples of 64. Use a W8A8"), (18_496, "at most 18432")]
)
def test_a_width_that_no_rank_can_hold(tmp_path, width, cause):
    folder = described(FOUR_BIT, tmp_path, {}, weights=False)
    assert cause in plan(edit_config(FOUR_BIT, Path(folder), moe_intermediate_size=width))


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (four_bit.w4a16_config(ignore=["lm_head"]), "serves only for routed experts"),
        (four_bit.w4a16_config(symmetric=False), "asymmetric weights"),
        (four_bit.w4a16_config(actorder="group"), "actorder"),
        (four_bit.w4a16_config(group_size=16), "groups of 16 weights (not 32 or 64 or 128)"),
        (
            four_bit.w4a16_config(strategy="channel", group_size=None),
            "per-channel weights in W4A16",
        ),
        (
            four_bit.w4a16_config([*four_bit.IGNORED, "re:.*gate$"], group_size=128),
            "takes only multiples of 128",
        ),
        (dict(quant_method="awq", bits=4, group_size=128, zero_point=True), "W4A16 experts"),
        (dict(quant_method="gptq", bits=4, group_size=128, desc_act=False, sym=True), "gptq"),
    ],
)
def test_other_four_bit_weights(checkpoints, tmp_path, config, cause):
    folder = edit_config(checkpoints.target("qwen3_moe"), tmp_path, quantization_config=config)
    assert cause in plan(folder)


def test_the_correction_is_modelslims_scale_bias():
    saved = load_file(next(Path(FOUR_BIT).glob("*.safetensors")))
    for matrix in (EXPERT, EXPERT.replace("up_proj", "down_proj")):
        weight, scale = (saved[f"{matrix}.{part}"][None] for part in ("weight", "weight_scale"))
        correction = w4a8.convert(weight.to("npu"), scale.to("npu"))
        torch.testing.assert_close(correction[0].cpu(), saved[f"{matrix}.scale_bias"].sum(dim=1))


def ones(*shape, dtype):
    return torch.ones(shape, dtype=dtype).to("npu")


def product(rows, **options):
    weight = ones(2, rows.shape[1], 8, dtype=torch.int32)
    options = {name: value for name, value in options.items() if value is not None}
    group_list = ones(2, dtype=torch.int64)
    return torch_npu.npu_grouped_matmul(
        [rows], [weight], group_list=group_list, **GROUPING, **options
    )


def w4a8_product(rows=None, depth=64, **changes):
    options = dict(
        scale=[ones(2, 1, 64, dtype=torch.int64)],
        bias=[ones(2, 64, dtype=torch.float32)],
        per_token_scale=[ones(2, dtype=torch.float32)],
        output_dtype=torch.bfloat16,
    )
    return product(ones(2, depth, dtype=torch.int8) if rows is None else rows, **options | changes)


def w4a16_product(*shape, dtype=torch.bfloat16):
    return product(ones(2, 64, dtype=torch.bfloat16), antiquant_scale=[ones(*shape, dtype=dtype)])


@pytest.mark.software_npu
@pytest.mark.parametrize(
    ("rule", "call"),
    [
        ("multiple of 64", lambda: w4a8_product(depth=96)),
        ("at most 18432", lambda: w4a8_product(depth=18_496)),
        ("and a bias", lambda: w4a8_product(bias=None)),
        ("scale is int64", lambda: w4a8_product(scale=[ones(2, 64, dtype=torch.int64)])),
        ("bias is fp32", lambda: w4a8_product(bias=[ones(2, 64, dtype=torch.bfloat16)])),
        ("G divides K", lambda: w4a16_product(2, 3, 64)),
        ("E, G, N", lambda: w4a16_product(2, 64, 2)),
        ("is like x", lambda: w4a16_product(2, 2, 64, dtype=torch.float32)),
    ],
)
def test_a_call_beyond_the_limits_fails(rule, call):
    with pytest.raises(RuntimeError, match=rule):
        call()


@pytest.mark.software_npu
def test_int8_rows_are_overwritten():
    w4a8_product(rows := ones(2, 64, dtype=torch.int8))
    assert (rows.cpu() != 1).all()


@pytest.mark.software_npu
@pytest.mark.parametrize(("hidden", "width"), [(1024, 64), (1024, 512)])
def test_w4a8_holds_what_the_plan_counts(hidden, width):
    experts, num_rows = W4A8Experts(hidden=hidden, width=width), 512
    layer = experts.layer
    layer.hidden_size, layer.intermediate_size_per_partition = hidden, width
    group_list = torch.full((experts.local,), num_rows // experts.local).to("npu")
    before = torch.npu.memory_allocated()
    rows, scales = ones(num_rows, hidden, dtype=torch.int8), ones(num_rows, dtype=torch.float32)
    torch.npu.reset_peak_memory_stats()
    experts.method.compute(layer, rows, scales, group_list, torch.bfloat16)
    held = torch.npu.max_memory_allocated() - before - w4a8.WORKSPACE_BYTES
    assert held == pytest.approx(2 * num_rows * experts.method.expert_width(None, layer), rel=0.02)


def swapped(real, matrix):
    return real(matrix).unflatten(1, (-1, 2)).flip(2).flatten(1)


def changing(position, change):
    def fault(real, name, compute, *args, **options):
        args = [change(arg) if index == position else arg for index, arg in enumerate(args)]
        return real(name, compute, *args, **options)

    return wrapped(int4, "launch", fault)


@pytest.mark.software_npu
@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("Graph: W4A8 experts", wrapped(int4, "_unpacked", swapped)),
        ("Graph: W4A8 experts", changing(5, torch.zeros_like)),
        ("Graph: W4A16 experts", wrapped(int4, "_unpacked", swapped)),
        ("Graph: W4A16 experts", changing(3, lambda scales: scales.roll(1, dims=1))),
    ],
    ids=["W4A8's nibbles", "W4A8's bias", "W4A16's nibbles", "W4A16's groups"],
)
def test_a_fault_fails_its_probe(name, fault, monkeypatch):
    assert probes.run(name).status == "ok"
    fault(monkeypatch)
    assert "values are wrong" in probes.run(name).detail


@pytest.mark.parametrize("chip", ["a2", pytest.param("a3", marks=pytest.mark.nightly)])
def test_the_manuals_kimi_k25_fits_and_its_weights_add_up(tmp_path, chip):
    (flags,) = serve_commands("Kimi-K2.5 and K2.6").values()
    kind, options = test_plan_latent.MODELS["Kimi-K2-W8A8"]
    model = write_config(tmp_path / "text", kind, **options)
    edit_config(tmp_path / "text", tmp_path, quantization_config=four_bit.w4a16_config())
    four_bit.write_kimi_k25_config(tmp_path)
    tower_bytes = moonvit.describe_published(tmp_path)
    shape = dict(hidden_size=7168, intermediate_size=12288, num_attention_heads=64, head_dim=128)
    draft = LlamaConfig(**shape, vocab_size=163840, num_hidden_layers=1, dtype="bfloat16")
    draft.architectures = ["LlamaForCausalLMEagle3"]
    draft.save_pretrained(tmp_path / "draft")
    speculation = json.loads(flags[-1]) | {"model": str(tmp_path / "draft")}
    facts = run_plan(tmp_path, "--chip", chip, *flags[:-1], json.dumps(speculation))
    assert isinstance(facts, dict), facts
    print(facts["memory"], facts["limits"])

    # An expert's weight takes half a byte, and 32 of them share a scale of two.
    sizes = {
        name: weight.numel() * (0.5 + 2 / 32 if ".experts." in name else 2)
        for name, weight in model.named_parameters()
    }
    by_hand = test_plan_latent.share_of_a_rank(sizes, tp=8, dp=2) + tower_bytes / 2**30
    assert facts["memory"]["weights_gib"] == pytest.approx(by_hand, rel=0.01)
    assert not facts["limits"]
