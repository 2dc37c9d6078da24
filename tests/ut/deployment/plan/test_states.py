"""Qwen3.5-27B's states in `plan`, from a folder without weights."""

import re

import pytest
from transformers import AutoConfig

from tests.support import hybrids
from tests.support.checkpoints import edit_config
from tests.support.planning import run_plan

WIDE = dict(vocab_size=248_320, hidden_size=5120, intermediate_size=17_408)
TEXT = WIDE | dict(num_hidden_layers=64, num_attention_heads=24, num_key_value_heads=4)
DELTA = dict(linear_num_key_heads=16, linear_num_value_heads=48, mamba_ssm_dtype="float32")
STATE = 48 * 48 * 128 * 128 * 4 / 2**30  # GiB in all of its layers.


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    folder, draft = map(tmp_path_factory.mktemp, ("27B", "draft"))
    text = TEXT | DELTA | dict(mtp_num_hidden_layers=1, max_position_embeddings=32_768)
    names = dict(architectures=["Qwen3_5ForCausalLM"], dtype="bfloat16")
    AutoConfig.for_model("qwen3_5_text", **text, **names).save_pretrained(folder)
    AutoConfig.for_model(
        "qwen3",
        **WIDE | dict(num_hidden_layers=5, num_attention_heads=32, num_key_value_heads=8),
        architectures=["DFlashDraftModel"],
        block_size=16,
        dflash_config=dict(mask_token_id=248_070, target_layer_ids=[1, 16, 31, 46, 61]),
    ).save_pretrained(draft)

    def plan(tokens, ranks=2, method="dflash"):
        model = ["-sc.model", draft] * (method == "dflash")
        speculation = "-sc.method", method, "-sc.num_speculative_tokens", tokens, *model
        return run_plan(folder, "--card-gb", 64, "-tp", ranks, *speculation)

    return plan


def test_states_limit_admission_and_graphs_and_the_advice_holds(plan):
    facts = plan(15)
    admitted, (limit,) = facts["admitted_requests"], facts["limits"]
    each = float(re.search(r"holds (\S+) GiB of recurrent states", limit["binds"])[1])
    # Pages are padded to whole blocks of keys, but the draft's five layers waste little more.
    assert 16 * STATE / 2 < each < 1.2 * 16 * STATE / 2
    assert 0 <= facts["memory"]["kv_cache_gib"] / each - admitted < 2
    assert f"about {admitted} of 256 requests" in limit["binds"]
    assert facts["requests_with_graphs"] == admitted
    for graphs in facts["target_graphs"], facts["draft_graphs"]:
        assert max(graph["requests"] or 0 for graph in graphs) == admitted

    for fix, changed in [("num_speculative_tokens 7", (7,)), ("--tensor-parallel-size 4", (15, 4))]:
        promised = int(re.search(rf"{fix} admits about (\d+)", limit["remedy"])[1])
        assert admitted < promised == pytest.approx(plan(*changed)["admitted_requests"], rel=0.1)


def test_mtp_needs_no_number_of_tokens_and_a_model_that_has_it(checkpoints, target):
    flags = "--card-gb", 64, "--dtype", "bfloat16", "-sc.method", "mtp"
    facts = run_plan(hybrids.write(checkpoints, "qwen3_next"), *flags)
    assert facts["batches"][0]["rows"] == 2
    assert "MTP" in run_plan(target, *flags, "-sc.num_speculative_tokens", 1)


def test_every_pass_of_mtp_has_graphs_for_what_is_admitted(plan):
    facts = plan(3, method="deepseek_mtp")  # An older name, which vLLM maps to "mtp".
    largest = {}
    for graph in facts["draft_graphs"]:
        if graph["pieces"] == 1:
            rows = graph["rows"] // graph["requests"]
            largest[rows] = max(largest.get(rows, 0), graph["requests"])
    assert largest == dict.fromkeys((4, 1), facts["admitted_requests"])
    assert facts["admitted_requests"] < 256


@pytest.mark.parametrize(
    ("changes", "flags", "cause"),
    [
        (dict(linear_conv_kernel_dim=3), [], "a convolution of width 3"),
        (dict(linear_value_head_dim=64), [], "delta heads of 32 by 64"),
        (dict(linear_num_key_heads=1), ["-tp", 2], "1 delta key heads"),
        ({}, ["--attention-backend", "FLASH_ATTN"], "FLASH_ATTN"),
        (
            dict(num_nextn_predict_layers=0),
            ["-sc.method", "mtp", "-sc.num_speculative_tokens", 1],
            "has no MTP layer",
        ),
    ],
)
def test_refusals(checkpoints, tmp_path, changes, flags, cause):
    folder = edit_config(hybrids.write(checkpoints, "qwen3_next"), tmp_path, **changes)
    assert cause in run_plan(folder, "--card-gb", 64, "--dtype", "bfloat16", *flags)


def test_a_draft_whose_keys_do_not_divide_a_page_is_refused(checkpoints):
    target = hybrids.write(checkpoints, "qwen3_next")
    draft = checkpoints.draft("dflash", target, num_attention_heads=3, num_key_value_heads=3)
    refusal = run_plan(target, "--card-gb", 64, "--dtype", "bfloat16", "-sc.model", draft)
    assert "do not divide the pages" in refusal
