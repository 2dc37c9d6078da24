"""The manual's commands for GLM-4.5 and MiniMax-M2 through `plan`, at their published sizes."""

import json
import re

import pytest
from transformers import AutoConfig

from tests.support import latent, quantised, routed
from tests.support.manual import serve_commands
from tests.support.planning import run_plan, write_config

GIB = 2**30
COMMANDS = serve_commands("GLM-4.5 and MiniMax-M2")
GLM = dict(head_dim=128, attention_bias=True, num_nextn_predict_layers=1)
# transformers' defaults are the sizes of GLM-4.5-Air and MiniMax-M2.
MODELS = {
    "GLM-4.5-Air": ("glm4_moe", GLM),
    "GLM-4.7-W8A8": (
        "glm4_moe",
        GLM
        | dict(hidden_size=5120, intermediate_size=12288, moe_intermediate_size=1536)
        | dict(num_hidden_layers=92, first_k_dense_replace=3, n_routed_experts=160)
        | dict(use_qk_norm=True, max_position_embeddings=202752),
    ),
    "MiniMax-M2.5-W8A8": ("minimax_m2", dict(rotary_dim=64)),
}
EXPERTS = {
    "glm4_moe": ("mlp", ("gate_proj", "up_proj", "down_proj")),
    "minimax_m2": ("block_sparse_moe", ("w1", "w2", "w3")),
}


def write(folder, name):
    """Only config.json and ModelSlim's description. Returns the bytes of each parameter."""
    kind, options = MODELS[name]
    model = write_config(folder, kind, **options)
    if is_int8 := "W8A8" in name:
        block, parts = EXPERTS[kind]
        matrices = [f"self_attn.{part}_proj" for part in "qkvo"]
        matrices += [f"{block}.experts.0.{part}" for part in parts]
        described = {
            f"model.layers.{layer}.{matrix}.{tensor}": quantised.DYNAMIC
            for layer in range(model.config.num_hidden_layers)
            for matrix in matrices
            for tensor in ("weight", "weight_scale")
        }
        (folder / quantised.DESCRIPTION).write_text(json.dumps(described))

    def width(name):
        if is_int8 and re.search(r"self_attn\.\w_proj\.weight|\.experts\.", name):
            return 1
        return 4 if "mlp.gate." in name else 2

    return {name: weight.numel() * width(name) for name, weight in model.named_parameters()}


def share_of_a_rank(sizes, ranks):
    whole = r"layernorm|mlp\.gate\."
    return sum(size / (1 if re.search(whole, name) else ranks) for name, size in sizes.items())


def test_the_manual_has_a_command_for_each():
    assert COMMANDS.keys() == MODELS.keys()


@pytest.mark.parametrize("chip", ["a2", pytest.param("a3", marks=pytest.mark.nightly)])
@pytest.mark.parametrize("name", MODELS)
def test_the_command_fits_and_its_sizes_add_up(tmp_path, name, chip):
    sizes, config = write(tmp_path, name), AutoConfig.from_pretrained(tmp_path)
    facts = run_plan(tmp_path, "--chip", chip, "--skip-tokenizer-init", *COMMANDS[name])
    assert isinstance(facts, dict), facts
    memory, stages = facts["memory"], facts["stages"]
    assert not facts["limits"] and memory["full_length_requests"] >= 1

    weights = sum(stage["weights_gib"] for stage in stages) * GIB
    assert weights == pytest.approx(share_of_a_rank(sizes, 8), rel=0.015)
    layers = config.num_hidden_layers + ("mtp" in " ".join(COMMANDS[name]))
    token = layers * 2 * 128 * 2  # Keys and values, of this rank's one head, in bf16.
    cache = sum(stage["kv_cache_gib"] for stage in stages) * GIB
    assert cache / token == pytest.approx(memory["kv_cache_tokens"], rel=0.001)


def test_the_stage_that_does_not_fit_is_named(tmp_path, monkeypatch):
    write(tmp_path, "MiniMax-M2.5-W8A8")
    flags = tmp_path, "--skip-tokenizer-init", "-tp", 4, "-pp", 2
    assert [stage["layers"] for stage in run_plan(*flags)["stages"]] == [31, 31]
    monkeypatch.setenv("VLLM_PP_LAYER_PARTITION", "2,60")
    assert run_plan(*flags).startswith("Pipeline stage 1 does not fit")


def test_streams_by_stage(deep_target, checkpoints, target):
    speculation = json.dumps(checkpoints.speculation("dflash", target))
    graphs = {
        "cudagraph_mode": "FULL_AND_PIECEWISE",
        "decode_cudagraph_capture_request_sizes": [1, 2],
        "prefill_cudagraph_capture_token_sizes": [64],
    }
    flags = "--speculative-config", speculation, "--compilation-config", json.dumps(graphs)
    facts = run_plan(deep_target, "-pp", 2, "--dtype", "bfloat16", *flags)
    # Two whole graphs and 33 pieces, and the draft's two in the last stage.
    assert [stage["streams"] for stage in facts["stages"]] == [35, 37]


@pytest.mark.parametrize(
    ("case", "draft", "flags", "words"),
    [
        ("glm", "dflash", (), "Glm4MoeForCausalLM does not give its layers' states to a draft"),
        ("minimax", "eagle3", ("-pp", 2), "does not pass hidden states between pipeline stages"),
        ("glm", "mtp", ("-pp", 2, "--no-async-scheduling"), "needs async scheduling"),
        ("minimax", "mtp", (), "has no MTP layer"),
        ("minimax", None, ("-pp", 4), "leaves a stage without any of the model's 3 layers"),
        ("minimax", None, ("-tp", 4, "-dcp", 2), "--decode-context-parallel-size 2"),
    ],
)
def test_refusals(checkpoints, case, draft, flags, words):
    target = (routed if case in routed.FAMILIES else latent).write(checkpoints, case)
    if draft:
        mtp = dict(method="mtp", num_speculative_tokens=1)
        speculation = mtp if draft == "mtp" else checkpoints.speculation(draft, target)
        flags += ("--speculative-config", json.dumps(speculation))
    assert words in run_plan(target, "--dtype", "bfloat16", *flags)
