"""`vllm-ascend plan` against what engines allocate and measure."""

import functools
import re
from pathlib import Path

import pytest
from transformers import AutoConfig

from tests.support import families, hybrids, latent, routed
from tests.support.checkpoints import SHAPE, edit_config
from tests.support.planning import Deployment
from tests.support.reference import random_prompts
from vllm_ascend import software_chip
from vllm_ascend.models.families import FAMILIES

GIB = 2**30
MANUAL = (Path(__file__).parents[2] / "docs/testing.md").read_text()
NIGHTLY = pytest.mark.nightly
WITH_OWN_TESTS = (*latent.ARCHITECTURES, "DeepseekV4ForCausalLM", "Qwen4ExpForCausalLM")
WITH_OWN_TESTS += ("KimiLinearForCausalLM", "InklingForConditionalGeneration")
WITH_OWN_TESTS += ("MiniMaxM3SparseForCausalLM",)
TEXT_FAMILIES = [
    architecture
    for architecture, family in FAMILIES.items()
    if not family.tower and architecture not in WITH_OWN_TESTS
]
# With a draft, where it changes the weights or the cache in a way of its own.
CASES = {
    "Qwen3ForCausalLM": ("qwen3", {}, "dflash-window"),
    "Qwen3MoeForCausalLM": ("qwen3_moe", {}, None),
    "Qwen3NextForCausalLM": ("qwen3_next", {}, "dflash-window"),
    "Qwen2ForCausalLM": ("qwen2", {"tie_word_embeddings": True}, None),
    "LlamaForCausalLM": ("llama", {}, "eagle3-reduced"),
    "MistralForCausalLM": ("mistral", {"sliding_window": 16}, None),
    "Phi3ForCausalLM": ("phi3", {"pad_token_id": None, "hidden_size": 256}, None),
    "Glm4MoeForCausalLM": (*routed.FAMILIES["glm"], None),
    "MiniMaxM2ForCausalLM": (*routed.FAMILIES["minimax"], None),
}


def allocated(worker):
    runner = worker.model_runner
    layers = runner.vllm_config.compilation_config.static_forward_context.values()
    sink_keys = [layer.sink_keys for layer in layers if hasattr(layer, "sink_keys")]
    zero_keys = [layer.zero_keys for layer in layers if hasattr(layer, "zero_keys")]
    storages = [tensor.untyped_storage() for tensor in (*runner.kv_caches, *sink_keys, *zero_keys)]
    caches = {storage.data_ptr(): storage.nbytes() for storage in storages}
    graphs = worker.cudagraph_memory_estimate
    taken = worker.requested_memory - worker.available_kv_cache_memory_bytes
    return {
        "models": runner.model_memory_usage,
        "kv_cache": sum(caches.values()),
        "activations": taken - runner.model_memory_usage - graphs,
        "graphs": graphs,
    }


def compare(deployment):
    """The plan's figures over the first rank's."""
    memory = deployment.plan()["memory"]
    memory["models_gib"] = memory["weights_gib"] + memory["draft_gib"]
    with deployment.start() as engine:
        real = engine.on_workers(allocated)[0]
        tokens = engine.call(
            lambda llm: (
                getattr(llm, "llm_engine", llm).vllm_config.cache_config.kv_cache_size_tokens
            )
        )
    print({name: (round(memory[f"{name}_gib"] * GIB), size) for name, size in real.items()})
    ratios = {name: memory[f"{name}_gib"] * GIB / size for name, size in real.items() if size}
    ratios["total"] = sum(memory[f"{name}_gib"] for name in real) * GIB / sum(real.values())
    return ratios | {"tokens": memory["kv_cache_tokens"] / tokens}


def assert_as_the_manual_says(ratios):
    """The estimates' bounds are read from the manual's table, so that the two cannot part."""
    print({name: round(ratio, 3) for name, ratio in ratios.items()})
    assert ratios["models"] == pytest.approx(1, rel=0.01)
    # The cache gets what the estimates leave, and holds as many tokens in a byte as planned.
    assert ratios["total"] == pytest.approx(1, rel=0.01)
    assert ratios["tokens"] == pytest.approx(ratios["kv_cache"], rel=0.01)
    for name in ratios.keys() & {"activations", "graphs"}:
        row = re.search(rf"\| {name.title()} \| An estimate.* \| ([\d.]+) to ([\d.]+) \|", MANUAL)
        least, most = map(float, row.groups())
        if software_chip() != "a2":  # Any other chip may have all the cores that `plan` allows.
            least = 0.95
        assert least <= ratios[name] <= most, name


@pytest.mark.parametrize("family", TEXT_FAMILIES)
def test_weights_and_cache_of_each_family(checkpoints, family):
    if family in CASES:
        kind, shape, draft = CASES[family]
    else:
        kind, options = families.case_of(family)
        shape, draft = options | {"pad_token_id": None}, None
    write = (
        functools.partial(hybrids.write, checkpoints) if "Next" in family else checkpoints.target
    )
    # A short rotary table, which would otherwise be most of the weights.
    target = write(kind, **shape, max_position_embeddings=512)
    speculation = draft and checkpoints.speculation(draft, target)
    ratios = compare(Deployment(target, speculative_config=speculation, enforce_eager=True))
    assert_as_the_manual_says(ratios)


@NIGHTLY
@pytest.mark.parametrize(
    ("kind", "draft", "options"),
    [
        ("qwen3", "dspark-reduced", {"tensor_parallel_size": 4}),
        ("qwen3_moe", "dflash2", {"tensor_parallel_size": 2, "enable_expert_parallel": True}),
        ("qwen3_moe", None, {"data_parallel_size": 2}),
    ],
)
def test_one_rank_of_several(checkpoints, kind, draft, options):
    """The cache is fixed: the plan sets aside HCCL's buffers, and the software NPU has none."""
    target = checkpoints.target(kind, max_position_embeddings=512)
    speculation = draft and checkpoints.speculation(draft, target)
    deployment = Deployment(
        target,
        speculative_config=speculation,
        enforce_eager=True,
        **options,
        num_gpu_blocks_override=50,
    )
    ratios = compare(deployment)
    assert ratios["models"] == pytest.approx(1, rel=0.01)
    assert ratios["kv_cache"] == 1


@NIGHTLY
@pytest.mark.parametrize(
    ("kind", "vocabulary", "width", "draft", "seqs", "tokens"),
    [
        ("qwen3", 151_936, 128, None, 16, 2048),
        ("qwen3", 151_936, 128, "dflash", 32, 2048),
        ("qwen3", 151_936, 128, "dflash", 12, 256),
        ("qwen3", 151_936, 128, "dspark-reduced", 16, 256),
        ("qwen3", 151_936, 128, "eagle3-reduced", 16, 256),
        ("qwen3", 320, 12288, None, 16, 4096),
        ("qwen3_moe", 320, 4096, None, 16, 4096),
    ],
)
def test_the_estimates(checkpoints, kind, vocabulary, width, draft, seqs, tokens):
    shape = dict(vocab_size=vocabulary, hidden_size=64)
    wide = {"moe_intermediate_size" if kind == "qwen3_moe" else "intermediate_size": width}
    target = checkpoints.target(kind, **shape, **wide)
    speculation = draft and dict(
        method=draft.partition("-")[0],
        model=checkpoints.draft(draft, target, **shape),
        num_speculative_tokens=7,
    )
    deployment = Deployment(
        target,
        gib=3,
        speculative_config=speculation,
        max_num_seqs=seqs,
        max_num_batched_tokens=tokens,
        compilation_config={"decode_cudagraph_capture_request_sizes": [1, seqs]},
    )
    assert_as_the_manual_says(ratios := compare(deployment))
    assert ratios["activations"] < 1.1  # Here attention's workspace does not decide them.


def test_what_cannot_fit_is_refused_without_weights(checkpoints, tmp_path):
    config_only = edit_config(
        checkpoints.target("qwen3"),
        tmp_path,
        num_hidden_layers=30,
        layer_types=None,
        intermediate_size=2**17,
    )
    # On four ranks, this has room for the weights and for prompts in pieces.
    deployment = Deployment(config_only, gib=2, skip_tokenizer_init=True)
    sentence = deployment.plan()
    assert "weights take 2.82 GiB" in sentence and "--tensor-parallel-size 4 (the" in sentence
    with pytest.raises(RuntimeError, match=re.escape(sentence)):
        deployment.start()


@NIGHTLY
@pytest.mark.software_npu
def test_what_only_the_profile_rules_out_and_the_advice(checkpoints):
    target, options = checkpoints.target("qwen3"), dict(gib=0.205, enforce_eager=True)
    # 48 MiB for one request fit in the budget beside the weights, but not beside a step.
    deployment = Deployment(target, max_model_len=32768, **options)
    sentence = deployment.plan()
    with pytest.raises(RuntimeError, match=re.escape(sentence)):
        deployment.start()
    length = int(re.search(r"--max-model-len (\d+)", sentence)[1])
    advised = Deployment(target, max_model_len=length, **options)
    assert advised.plan()["memory"]["max_model_len"] == length
    with advised.start() as engine:
        assert len(engine.generate(random_prompts([9]))[0].outputs[0].token_ids) == 24


def test_layers_are_refused_in_the_same_words(tmp_path):
    shape = SHAPE | dict(num_hidden_layers=2, num_local_experts=4)
    config = AutoConfig.for_model("gpt_oss", **shape, architectures=["GptOssForCausalLM"])
    config.save_pretrained(tmp_path)
    deployment = Deployment(str(tmp_path), skip_tokenizer_init=True)
    sentence = deployment.plan()
    assert "attention sinks" in sentence
    with pytest.raises(RuntimeError, match=re.escape(sentence)):
        deployment.start()
