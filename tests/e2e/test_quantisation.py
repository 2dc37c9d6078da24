"""W8A8 targets, against the fake-quantised layers of the tools that write them.

In 16 bits a value now and then rounds to the next int8 step, so errors are judged by quantile.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from tests.support import hub, quantised
from tests.support.engine import DEFAULTS, EXACT, Engine, greedy
from tests.support.planning import Deployment
from tests.support.quantised import DYNAMIC, MIX, ROTATED, SMOOTHED, STATIC, logprob_errors
from tools.bench.steps import measure

NIGHTLY = pytest.mark.nightly
# For the median and the ninth decile, in nats. The logits reach about 30.
LIMITS = {"float16": (0.2, 0.6), "bfloat16": (0.3, 1.0)}
MIXED = {r"0\.mlp\.down": "FLOAT", r"layers\.1": DYNAMIC, r"2\.self_attn": MIX, "_proj": STATIC}
MOE = {"experts": DYNAMIC, "_proj": STATIC}
FEW = dict(max_num_seqs=2)


def is_close(errors, dtype):
    print("Errors:", errors)
    return bool((errors < LIMITS[dtype]).all())


def errors_beside_modelslim(engine, folder):
    reference = load_file(Path(folder, "reference/logprobs.safetensors"))
    outputs = engine.generate(reference["tokens"].tolist(), greedy(1, prompt_logprobs=5))
    errors = [
        max(abs(expected[token].item() - found.logprob) for token, found in top.items())
        for output, rows in zip(outputs, reference["logprobs"], strict=True)
        for top, expected in zip(output.prompt_logprobs[1:], rows, strict=False)
    ]
    return np.quantile(errors, [0.5, 0.9])


def assert_serves(checkpoints, engine, target, prompts, dtype):
    errors = logprob_errors(checkpoints.models[target], prompts, engine.tokens(prompts, greedy(12)))
    assert is_close(errors, dtype)


def static_layers(worker):
    return [m for m in worker.model_runner.get_model().modules() if hasattr(m, "int_bias")]


@torch.inference_mode()
def add_the_bias_on_every_rank(worker):
    for layer in static_layers(worker):
        layer.int_bias.copy_(layer.quant_bias)


@torch.inference_mode()
def drop_the_offset(worker):
    for layer in static_layers(worker):
        for name in ("offset", "offsets", "norm_offsets"):
            getattr(layer.quant_method.quantizer, name).zero_()


def reload(worker):
    worker.reload_weights()


def test_modelslims_own_checkpoint_on_two_cards_and_two_faults():
    options = dict(tensor_parallel_size=2, quantization="ascend", skip_tokenizer_init=True)
    with Engine(SMOOTHED, dtype="float16", enforce_eager=True, **options) as engine:
        assert is_close(errors_beside_modelslim(engine, SMOOTHED), "float16")
        for fault in (add_the_bias_on_every_rank, drop_the_offset):
            engine.on_workers(fault)
            assert not is_close(errors_beside_modelslim(engine, SMOOTHED), "bfloat16")
            engine.on_workers(reload)
            assert is_close(errors_beside_modelslim(engine, SMOOTHED), "float16")


@pytest.mark.software_npu
def test_modelslims_own_experts():
    with Engine(ROTATED, dtype="bfloat16", skip_tokenizer_init=True, **FEW) as engine:
        assert is_close(errors_beside_modelslim(engine, ROTATED), "bfloat16")
        step = engine.call(measure, 2)
    assert (step["layer_operators"], step["blocking_reads"], step["task_updates"]) == (15, 0, 2)


@NIGHTLY
@pytest.mark.parametrize(("folder", "dtype"), [(SMOOTHED, "bfloat16"), (ROTATED, "float16")])
def test_in_the_other_dtype_and_after_a_reload(folder, dtype):
    with Engine(folder, dtype=dtype, skip_tokenizer_init=True, **FEW) as engine:
        assert is_close(errors := errors_beside_modelslim(engine, folder), "bfloat16")
        engine.on_workers(drop_the_offset)
        engine.on_workers(reload)
        assert (errors_beside_modelslim(engine, folder) == errors).all()


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("qwen3", dict(dynamic=False, symmetric=False)),
        pytest.param("qwen3_moe", dict(dynamic=True), marks=NIGHTLY),
        pytest.param("qwen2", dict(dynamic=True, strategy="tensor"), marks=NIGHTLY),
        pytest.param("qwen3_moe", dict(dynamic=False, strategy="tensor"), marks=NIGHTLY),
    ],
)
def test_compressed_tensors(checkpoints, prompts, kind, options):
    target = quantised.compressed(checkpoints, checkpoints.target(kind), **options)
    with Engine(target, dtype="float16", **FEW) as engine:
        # Its dynamic steps are 1/127.5 of a row's range and a card's 1/127, so they round apart.
        exact = kind == "qwen3"
        assert_serves(checkpoints, engine, target, prompts, "float16" if exact else "bfloat16")
        if exact and EXACT:
            assert engine.call(measure, 2)["layer_operators"] == 11


@NIGHTLY
@pytest.mark.parametrize("mode", ["PIECEWISE", "FULL", "FULL_AND_PIECEWISE"])
def test_every_type_in_the_other_graph_modes(checkpoints, prompts, mode):
    target = quantised.modelslim(checkpoints, checkpoints.target(), MIXED, "layernorm|_proj")
    graphs = {"cudagraph_mode": mode, "prefill_cudagraph_capture_token_sizes": [8, 48]}
    with Engine(target, dtype="float16", compilation_config=graphs, **FEW) as engine:
        assert_serves(checkpoints, engine, target, prompts, "float16")


@NIGHTLY
@pytest.mark.parametrize(
    "parallel",
    [
        dict(tensor_parallel_size=2),
        dict(data_parallel_size=2),
        dict(data_parallel_size=2, tensor_parallel_size=2, enable_expert_parallel=True),
    ],
    ids=["tensor", "data", "all three"],
)
def test_experts_in_parallel(checkpoints, prompts, parallel):
    target = quantised.modelslim(checkpoints, checkpoints.target("qwen3_moe"), MOE, "layernorm")
    with Engine(target, dtype="float16", **parallel, **FEW) as engine:
        assert_serves(checkpoints, engine, target, prompts, "float16")


@NIGHTLY
@pytest.mark.parametrize(
    ("kind", "options"),
    [("phi3", {"pad_token_id": None, "hidden_size": 256}), ("glm4", {"pad_token_id": None})],
)
def test_checkpoints_that_are_saved_fused(checkpoints, prompts, kind, options):
    target = quantised.modelslim(checkpoints, checkpoints.target(kind, **options), MIXED)
    dtype = "bfloat16" if kind == "glm4" else "float16"  # vLLM refuses GLM-4 in fp16.
    with Engine(target, dtype=dtype, enforce_eager=True) as engine:
        assert_serves(checkpoints, engine, target, prompts, "bfloat16")


@NIGHTLY
def test_from_a_hub(checkpoints, tmp_path):
    folder = shutil.copytree(ROTATED, tmp_path / "repository")
    draft = checkpoints.speculation("dflash", checkpoints.target("qwen3_moe", num_hidden_layers=2))
    options = DEFAULTS | dict(dtype="bfloat16", skip_tokenizer_init=True, enforce_eager=True)
    # In a new process: the hub's client reads its address when it is imported.
    with hub.serving(folder, tmp_path / "cache") as (name, env):
        options |= dict(model=name, speculative_config=draft)
        script = f"import vllm; print('Served', vllm.LLM(**{options!r}).model_config.quantization)"
        env = os.environ | env | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
        printed = subprocess.check_output([sys.executable, "-c", script], env=env, text=True)
    assert "Served ascend" in printed
    assert "QuaRot has folded" in printed  # So the rotation was fetched too.


def loading_peak(worker):
    """Loads the model once more, beside the first."""
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader import get_model

    config = worker.vllm_config
    config.compilation_config.static_forward_context.clear()
    torch.npu.reset_peak_memory_stats()
    before = torch.npu.memory_allocated()
    with set_current_vllm_config(config):
        model = get_model(vllm_config=config)  # noqa: F841
    return torch.npu.memory_allocated() - before, torch.npu.max_memory_allocated() - before


@NIGHTLY
@pytest.mark.parametrize(
    ("kind", "types"), [("qwen3", {"_proj": STATIC}), ("qwen3_moe", MOE)], ids=["dense", "MoE"]
)
def test_weights_take_the_checkpoints_size(checkpoints, kind, types):
    shape = dict(hidden_size=1024, intermediate_size=3072, moe_intermediate_size=768, head_dim=128)
    source = checkpoints.target(kind, **shape, max_position_embeddings=512, num_hidden_layers=4)
    target = quantised.modelslim(checkpoints, source, types, "layernorm", torch.bfloat16)
    saved = Path(target, "quant_model_weights.safetensors").stat().st_size
    deployment = Deployment(target, enforce_eager=True)
    planned = deployment.plan()["memory"]["weights_gib"] * 2**30
    with deployment.start() as engine:
        ((held, peak),) = engine.on_workers(loading_peak)
    print(f"Of the checkpoint: planned {planned / saved}, held {held / saved}, peak {peak / saved}")
    assert planned == pytest.approx(held, rel=0.02)
    assert held < 1.05 * saved
    assert peak < 1.05 * saved + saved / 4
