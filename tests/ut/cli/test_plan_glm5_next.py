"""The manual's commands for GLM-5.3-Flash, at its published size, through `plan`."""

import json
import re

import pytest
import torch
from transformers import Glm5NextForConditionalGeneration

from tests.support import glm5_next, quantised, releases
from tests.support.manual import serve_commands
from tests.support.planning import run_plan
from vllm_ascend.checkpoints.schemes import MODELSLIM, SCHEMES

COMMANDS = serve_commands("GLM-5.3-Flash")
RELEASE, W8A8 = "zai-org/GLM-5.3-Flash", "GLM-5.3-Flash-w8a8"
# Which parameters every rank holds whole.
WHOLE = r"q_a_proj|kv_a_proj|[fg]_a_proj|norm|\.gate\.|indexer|hc_|eh_proj|patch_embed|downsample"


def describe(folder, name):
    """Writes the configuration and any description. Returns each tensor's bytes on the cards."""
    config = glm5_next.configuration(glm5_next.PUBLISHED, glm5_next.PUBLISHED_TOWER)
    with torch.device("meta"):
        model, mtp = Glm5NextForConditionalGeneration(config), glm5_next.Mtp(config.text_config)
    recipe = glm5_next.RECIPE if name == W8A8 else {r"\.experts\.": quantised.DYNAMIC}
    sizes, described = {}, {}
    for tensor, weight in glm5_next.published_weights(model, mtp):
        layer = tensor.removesuffix(".weight")
        kinds = (kind for pattern, kind in recipe.items() if re.search(pattern, layer))
        kind = next(kinds, "FLOAT") if weight.dim() == 2 and layer != tensor else "FLOAT"
        described[tensor] = kind
        if kind != "FLOAT":
            described |= {f"{layer}.{part}": kind for part in SCHEMES[MODELSLIM][kind].tensors}
        sizes[tensor] = weight.numel() * (2 if kind == "FLOAT" else 1)
    if name == W8A8:
        (folder / quantised.DESCRIPTION).write_text(json.dumps(described))
    else:
        config.quantization_config = releases.FP8.config
    config.dtype = torch.bfloat16
    config.save_pretrained(folder)
    glm5_next.save_processor(folder, config)
    return sizes


def test_the_manual_has_a_command_for_each_format():
    assert {*COMMANDS} == {RELEASE, W8A8}


@pytest.mark.nightly
@pytest.mark.parametrize(("name", "chip"), [(RELEASE, "a3"), (W8A8, "a2")])
def test_the_command_fits_and_its_weights_add_up(tmp_path, name, chip):
    sizes, flags = describe(tmp_path, name), COMMANDS[name]
    facts = run_plan(tmp_path, "--chip", chip, *flags)
    assert isinstance(facts, dict), facts
    tp, dp = (int(flags[flags.index(flag) + 1]) if flag in flags else 1 for flag in ("-tp", "-dp"))
    expected = 0
    for tensor, size in sizes.items():
        if ".experts." in tensor:
            size /= tp * dp
        elif dp > 1 and ".mlp." in tensor and ".visual." not in tensor:
            pass  # The other MLPs are then whole, and each rank has some of the rows.
        elif not re.search(WHOLE, tensor):
            size /= tp
        expected += size / 2**30
    memory = facts["memory"]
    print(name, memory, expected)
    # The sum leaves out the scales, the absorbed copy of kv_b_proj and the draft's buffers.
    assert expected <= memory["weights_gib"] + memory["draft_gib"] <= 1.03 * expected
    assert not facts["limits"]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["-pp", 2], "has no pipeline stages"),
        (["-tp", 2, "-dcp", 2], "context-parallel"),
        (["--prefix-match-unit", 2], "a multiple of that"),
    ],
)
def test_refusals(checkpoints, flags, words):
    assert words in run_plan(glm5_next.write(checkpoints), "--dtype", "bfloat16", *flags)


def test_a_quantised_tower_is_refused(checkpoints):
    types = {r"visual\.blocks.*qkv$": quantised.DYNAMIC}
    target = quantised.modelslim(checkpoints, glm5_next.write(checkpoints), types)
    assert "has a quantised vision tower" in run_plan(target, "--dtype", "bfloat16")


def test_a_lower_limit_on_pictures_lowers_the_towers_memory(checkpoints):
    def activations(**options):
        flags = "--dtype", "bfloat16", "--max-num-batched-tokens", 128, "--max-num-seqs", 2
        facts = run_plan(target, *flags, "--mm-processor-kwargs", json.dumps(options))
        return facts["memory"]["activations_gib"]

    target = glm5_next.write(checkpoints)
    assert activations(max_image_tokens=8000) > activations(max_pixels=1 << 26) == activations()


@pytest.mark.nightly
def test_the_official_tutorials_command_for_an_a3_node(tmp_path):
    describe(tmp_path, W8A8)
    flags = """--chip a3 --max-model-len 1048576 -tp 16 --enable-expert-parallel --max-num-seqs 32
        --max-num-batched-tokens 8192 --quantization ascend --mamba-ssm-cache-dtype bfloat16
        --limit-mm-per-prompt {"image":1,"video":0} --gpu-memory-utilization 0.92
        --speculative-config {"num_speculative_tokens":5,"method":"deepseek_mtp"}
        --compilation-config {"cudagraph_mode":"FULL_DECODE_ONLY"}"""
    plain = run_plan(tmp_path, *flags.split())
    int8 = run_plan(tmp_path, *flags.split(), "--kv-cache-dtype", "int8")
    ratio = int8["memory"]["kv_cache_tokens"] / plain["memory"]["kv_cache_tokens"]
    print(plain["memory"], int8["memory"], ratio)
    assert not int8["limits"] and 1.4 < ratio < 1.5


def test_a_draft_with_ordinary_attention_is_refused(checkpoints):
    """No usual number of keys and values fills a page of latents and pooled keys."""
    target = glm5_next.write(checkpoints)
    draft = checkpoints.draft("dflash", target)
    refusal = run_plan(target, "--dtype", "bfloat16", "--language-model-only", "-sc.model", draft)
    assert "do not divide the pages" in refusal
