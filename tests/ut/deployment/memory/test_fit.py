"""Memory at real sizes, from folders that hold only config.json."""

import re

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM
from vllm.distributed import parallel_state
from vllm.model_executor.layers import rotary_embedding

from tests.support.checkpoints import SHAPE, edit_config
from tests.support.planning import run_plan
from vllm_ascend import patches
from vllm_ascend.deployment.memory.account import count_memory
from vllm_ascend.deployment.memory.advice import check_fit

GIB = 2**30
QWEN3 = dict(vocab_size=151_936, head_dim=128, max_position_embeddings=40_960)
SIZES = {
    "32B": dict(hidden_size=5120, intermediate_size=25_600, num_hidden_layers=64)
    | dict(num_attention_heads=64, num_key_value_heads=8),
    "235B": dict(hidden_size=4096, moe_intermediate_size=1536, num_hidden_layers=94)
    | dict(num_attention_heads=64, num_key_value_heads=4, num_experts=128),
}


@pytest.fixture(autouse=True)
def as_in_a_worker():
    patches.apply(*patches.IN_WORKER)


@pytest.fixture
def qwen3(tmp_path):
    def write(size):
        kind, name = ("qwen3_moe", "Qwen3Moe") if size == "235B" else ("qwen3", "Qwen3")
        names = dict(architectures=[f"{name}ForCausalLM"], dtype="bfloat16")
        AutoConfig.for_model(kind, **QWEN3, **SIZES[size], **names).save_pretrained(tmp_path)
        return tmp_path

    return write


@pytest.mark.parametrize(
    ("size", "card", "smallest"), [("32B", 64, 2), ("32B", 32, 4), ("235B", 64, 16)]
)
def test_the_smallest_parallel_size(qwen3, size, card, smallest):
    model = qwen3(size), "--card-gb", card
    assert f"Use --tensor-parallel-size {smallest} (the smallest that fits)" in run_plan(*model)
    assert "does not fit" in run_plan(*model, "-tp", smallest // 2)
    assert run_plan(*model, "-tp", smallest)["memory"]["full_length_requests"] >= 1


def test_weights_and_cache_by_another_count(qwen3):
    folder = qwen3("32B")
    with torch.device("meta"):
        weights = (
            2
            * AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)).num_parameters()
        )
    memory = run_plan(folder, "-tp", 2)["memory"]
    assert memory["weights_gib"] * GIB == pytest.approx(weights / 2, rel=0.001)
    token = 64 * 2 * 4 * 128 * 2  # Layers, keys and values, this rank's heads, and bf16.
    assert memory["kv_cache_gib"] * GIB / token == pytest.approx(memory["kv_cache_tokens"], abs=1)


def test_the_length_that_is_advised_fits(qwen3):
    model = qwen3("32B"), "-tp", 2, "--gpu-memory-utilization", 0.6
    length = int(re.search(r"or --max-model-len (\d+)", run_plan(*model))[1])
    assert 1 <= run_plan(*model, "--max-model-len", length)["memory"]["full_length_requests"] < 1.02
    assert run_plan(*model, "--max-model-len", "auto")["memory"]["max_model_len"] == length


def test_a_fixed_cache(target):
    block = 3 * 2 * 2 * 64 * 2 * 128
    flags = target, "--dtype", "bfloat16", "--max-model-len", 512, "--kv-cache-memory-bytes"
    memory = run_plan(*flags, 5 * block)["memory"]
    assert (memory["kv_cache_tokens"], len(memory["estimated"])) == (640, 2)
    assert run_plan(*flags, 5 * block - 1).endswith("Use a larger value, or --max-model-len 384.")
    assert run_plan(*flags, 61 * GIB).endswith("Use a smaller cache.")


def test_a_worker_refuses_nothing_on_an_estimate(configure, target):
    account = count_memory(configure(target, max_model_len=512), card=16 << 20)
    check_fit(account, trust_estimates=False)
    with pytest.raises(ValueError, match="does not fit"):
        check_fit(account, trust_estimates=True)


@pytest.mark.parametrize("draft", ["dflash", "dflash2", "dspark-reduced", "eagle3-reduced"])
def test_every_kind_of_draft_is_built_without_values(configure, checkpoints, target, draft):
    config = configure(target, speculative_config=checkpoints.speculation(draft, target))
    layers = count_memory(config, GIB).skeleton.cache_layers.values()
    assert sum(layer.is_draft for layer in layers) == (1 if "eagle" in draft else 2)


def test_counting_leaves_no_trace(configure, checkpoints, target):
    config = configure(target, speculative_config=checkpoints.speculation("dspark", target))
    before = parallel_state._TP, dict(rotary_embedding._ROPE_DICT), torch.npu.memory_allocated()
    count_memory(config, GIB, tensor_parallel_size=2)
    after = parallel_state._TP, rotary_embedding._ROPE_DICT, torch.npu.memory_allocated()
    assert after == before
    assert not config.compilation_config.static_forward_context
    assert config.parallel_config.tensor_parallel_size == 1


@pytest.mark.parametrize(
    ("shape", "size", "named"),
    [
        (dict(num_attention_heads=6, num_key_value_heads=3), 2, "3 key-value heads. Use 1."),
        (dict(intermediate_size=130), 4, "130 MLP columns. Use 1 or 2."),
    ],
)
def test_a_size_that_the_shape_rules_out(target, tmp_path, shape, size, named):
    assert run_plan(edit_config(target, tmp_path, **shape), "-tp", size).endswith(named)


def test_the_layers_causes_join_those_of_the_configuration(tmp_path):
    shape = SHAPE | dict(num_hidden_layers=2, architectures=["Gemma2ForCausalLM"])
    AutoConfig.for_model("gemma2", **shape).save_pretrained(tmp_path)
    layers = run_plan(tmp_path)
    assert layers == "The model's layers use what is not supported on Ascend: a soft cap."
    both = run_plan(tmp_path, "--dtype", "float32")
    assert both.startswith("--dtype float32 is not supported") and both.endswith(layers)
