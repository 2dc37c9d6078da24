"""What DeepSeek-V4 rules out, in the words of `plan` and of the server."""

import json

import pytest

from tests.support import deepseek_v4, quantised
from tests.support.checkpoints import edit_config
from tests.support.planning import run_plan


def drafting(method, **options):
    return ["--speculative-config", json.dumps(deepseek_v4.speculation(method, **options))]


def refusal(model, *flags):
    return run_plan(model, "--dtype", "bfloat16", "--skip-tokenizer-init", *flags)


@pytest.mark.parametrize(
    ("changes", "flags", "words"),
    [
        (deepseek_v4.DSPARK, ["-pp", 3, *drafting("dspark")], "reads its last 2 layers"),
        ({}, ["--disable-hybrid-kv-cache-manager"], "manager is not supported for DeepSeek-V4"),
        ({}, ["--kv-cache-dtype", "bfloat16"], "--kv-cache-dtype is not supported for"),
        (dict(head_dim=256, hc_mult=2), [], "hc_mult 2"),
        (dict(num_attention_heads=4), ["-tp", 4], "output groups"),
        (deepseek_v4.DSPARK, drafting("mtp"), "holds a DSpark draft in place of MTP"),
        ({}, drafting("dspark"), "Use the method mtp"),
        ({}, ["-tp", 2, *drafting("mtp", draft_tensor_parallel_size=1)], "split as its target"),
    ],
)
def test_refusals(checkpoints, tmp_path, changes, flags, words):
    assert words in refusal(
        edit_config(deepseek_v4.write(checkpoints), tmp_path, **changes), *flags
    )


def test_a_draft_from_another_checkpoint(checkpoints):
    flags = drafting("dflash", model=checkpoints.draft("dflash", checkpoints.target("qwen3")))
    assert "only the draft in its own checkpoint" in refusal(deepseek_v4.write(checkpoints), *flags)


@pytest.mark.parametrize("layer", ["wo_a", "compressor.wgate"])
def test_int8_where_only_floats_are_served(checkpoints, layer):
    recipe = {f"attn.{layer}": quantised.DYNAMIC} | deepseek_v4.RECIPE
    words = refusal(quantised.modelslim(checkpoints, deepseek_v4.write(checkpoints), recipe))
    assert isinstance(words, str) and layer in words


def test_v4_1_is_refused_with_its_reason_alone(tmp_path):
    config = dict(model_type="deepseek_v41", architectures=["DeepseekV41ForCausalLM"])
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert refusal(tmp_path).endswith("neither takes candidates nor returns scores.")
