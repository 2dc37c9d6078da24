"""--decode-context-parallel-size in `plan`: what it refuses, and what it saves."""

import json

import pytest

from tests.support import kimi, latent, latent_drafts
from tests.support.checkpoints import edit_config
from tests.support.planning import run_plan
from tests.ut.cli import test_plan_latent

SHARDED = dict(tensor_parallel_size=2, decode_context_parallel_size=2)
MTP = dict(method="mtp", num_speculative_tokens=2)
MOONCAKE = dict(kv_connector="MooncakeConnector", kv_role="kv_both")


@pytest.mark.parametrize(
    ("case", "heads", "options", "words"),
    [
        ("v3.2", 2, {}, "needs latent attention .MLA. without an indexer"),
        ("v3", 2, dict(cp_kv_cache_interleave_size=96), "interleave-size 96 .* a power of two"),
        ("v3", 2, dict(cp_kv_cache_interleave_size=0), "interleave-size 0 .* a power of two"),
        ("v3", 2, dict(kv_transfer_config=MOONCAKE), "size 2 .* with --kv-transfer-config"),
        ("v3", 2, dict(kv_offloading_size=1), "size 2 .* with --kv-offloading-size"),
        (
            "v3",
            2,
            dict(speculative_config=MTP | dict(draft_decode_context_parallel_size=1)),
            "draft_decode_context_parallel_size of 1",
        ),
        (
            "v3",
            6,
            dict(tensor_parallel_size=3, decode_context_parallel_size=3),
            "size 3 is not supported on Ascend. Use a power of two",
        ),
        ("v3", 256, {}, "gathers 256 heads, .* Use at most 1"),
        ("v3", 2, dict(prefill_context_parallel_size=2), "--prefill-context-parallel-size 2"),
    ],
)
def test_refusals(checkpoints, configure, tmp_path, case, heads, options, words):
    source = latent.write(checkpoints, case)
    model = edit_config(source, tmp_path, num_attention_heads=heads, num_key_value_heads=heads)
    with pytest.raises(ValueError, match=words):
        configure(model, **SHARDED | options)


@pytest.mark.parametrize("kind", ["eagle3", "dflash", "latent with windows"])
def test_a_draft_whose_cache_cannot_be_sharded_is_refused(checkpoints, configure, kind):
    target = latent.write(checkpoints, "v3")
    if kind == "latent with windows":
        speculation, _ = latent_drafts.speculation(checkpoints, "dflash", target)
    else:
        speculation = checkpoints.speculation(kind, target)
    with pytest.raises(ValueError, match="size 2 is not supported on Ascend with the draft"):
        configure(target, speculative_config=speculation, **SHARDED)


def test_replicated_queries_are_ignored_as_a_flag_and_refused_as_a_variable(
    checkpoints, configure, monkeypatch
):
    target = latent.write(checkpoints, "v3")
    config = configure(target, dcp_q_replicate=True, **SHARDED)
    assert not config.parallel_config.dcp_q_replicate
    monkeypatch.setenv("VLLM_DCP_Q_REPLICATE", "1")
    with pytest.raises(ValueError, match="VLLM_DCP_Q_REPLICATE"):
        configure(target, **SHARDED)


@pytest.mark.parametrize("size", [8, pytest.param(2, marks=pytest.mark.nightly)])
def test_plan_gives_a_rank_its_share_of_each_token(tmp_path, size):
    """DeepSeek-V3 at its published size, with the flags as the official tutorials type them."""
    test_plan_latent.write(tmp_path, "DeepSeek-V3-W8A8")
    flags = f"""--skip-tokenizer-init -tp 8 -dp 2 --enable-expert-parallel --max-num-seqs 64
        --prefill-context-parallel-size 1 --decode-context-parallel-size {size}
        --block-size 128 --cp-kv-cache-interleave-size 128"""
    facts = run_plan(tmp_path, *flags.split(), "--speculative-config", json.dumps(MTP))
    assert isinstance(facts, dict), facts
    memory = facts["memory"]
    whole_token = (61 + 1) * 576 * 2
    share = memory["kv_cache_gib"] * 2**30 / memory["kv_cache_tokens"] / whole_token
    print(size, share * size, memory)
    assert share == pytest.approx(1 / size, rel=0.01)


@pytest.mark.nightly
def test_plan_shards_a_hybrids_keys_and_not_its_states(checkpoints):
    target = kimi.write(checkpoints, "k3-text")

    def token_bytes(size, length):
        facts = run_plan(
            target, "--dtype", "bfloat16", "-tp", 2, "-dcp", size, "--max-model-len", length
        )
        assert isinstance(facts, dict), facts
        return facts["memory"]["kv_cache_gib"] * 2**30 / facts["memory"]["kv_cache_tokens"]

    assert token_bytes(2, 32768) / token_bytes(1, 32768) == pytest.approx(0.5, rel=0.05)
    assert token_bytes(2, 256) / token_bytes(1, 256) > 0.9
