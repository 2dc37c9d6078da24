"""What the latent operators rule out, in the words of `plan` and of the server."""

import json

import pytest

from tests.support import latent
from tests.support.checkpoints import edit_config
from tests.support.planning import run_plan

MTP_16 = ["--speculative-config", '{"method": "mtp", "num_speculative_tokens": 16}']
FULL = ["--compilation-config", '{"cudagraph_mode": "FULL"}']


@pytest.mark.parametrize(
    ("case", "changes", "flags", "words"),
    [
        ("v3", {}, MTP_16, "num_speculative_tokens to at most 15"),
        ("v3", {}, FULL, "Use FULL_AND_PIECEWISE"),
        ("v3", {}, ["--max-num-batched-tokens", 65536], "takes 4096 in a call"),
        ("v3", {}, ["--attention-backend", "FLASH_ATTN"], "has no latent attention"),
        ("v3", {"rope_interleave": False}, [], "rope_interleave"),
        ("v3", {"kv_lora_rank": 256}, [], "a latent of 256 + 64 values"),
        (
            "v3.2",
            {"index_head_dim": 64, "index_topk": 4096},
            [],
            "head of 64, an index_topk of 4096",
        ),
        ("v3.2", {"indexer_types": ["shared"] * 3}, [], "none precedes it"),
        (
            "kimi",
            {},
            MTP_16[:1] + ['{"method": "mtp", "num_speculative_tokens": 1}'],
            "no MTP layer",
        ),
    ],
)
def test_refusals(checkpoints, tmp_path, case, changes, flags, words):
    model = edit_config(latent.write(checkpoints, case), tmp_path, **changes)
    assert words in run_plan(model, "--dtype", "bfloat16", "--skip-tokenizer-init", *flags)


def test_several_mtp_modules_set_the_default_k_and_the_largest(checkpoints, configure, tmp_path):
    model = edit_config(latent.write(checkpoints, "v3"), tmp_path, num_nextn_predict_layers=2)
    assert configure(model, speculative_config=dict(method="mtp")).num_speculative_tokens == 2
    with pytest.raises(ValueError, match="has 2 MTP modules"):
        configure(model, speculative_config=dict(method="mtp", num_speculative_tokens=4))
    adaptive = dict(method="mtp", enable_adaptive_verification=True)
    with pytest.raises(ValueError, match="with enable_adaptive_verification Ascend runs only"):
        configure(model, speculative_config=adaptive)


@pytest.mark.parametrize(
    ("case", "flags"), [("v3", [*MTP_16, "--enforce-eager"]), ("v3.2", [*MTP_16, *FULL])]
)
def test_only_the_fused_operators_graphs_have_the_limit(checkpoints, case, flags):
    assert "memory" in run_plan(latent.write(checkpoints, case), "--dtype", "bfloat16", *flags)


@pytest.mark.parametrize(("case", "tokens"), [("v3", 15), ("v3.2", 19)])
def test_a_drafts_own_length_is_cut_to_the_limit(configure, checkpoints, tmp_path, case, tokens):
    target = latent.write(checkpoints, case)
    draft = edit_config(checkpoints.draft("dflash", target), tmp_path, block_size=20)
    config = configure(target, speculative_config={"method": "dflash", "model": draft})
    assert config.speculative_config.num_speculative_tokens == tokens


def test_glm_flash_offers_no_states_to_a_draft(checkpoints):
    target = latent.write(checkpoints, "glm-flash")
    speculation = json.dumps(checkpoints.speculation("dflash", target))
    assert "does not give its layers' states" in run_plan(
        target, "--speculative-config", speculation
    )
