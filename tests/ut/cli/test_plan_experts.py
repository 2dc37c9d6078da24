"""What `plan` says of the way to the experts, for DeepSeek-V3's layers."""

import pytest

from tests.support.planning import run_plan, write_config
from vllm_ascend.cli.plan.table import table


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deepseek")
    write_config(folder, "deepseek_v3", num_hidden_layers=2, first_k_dense_replace=1)

    def plan(replicas, *flags, chip="a2"):
        usual = ["--max-model-len", 4096, "--max-num-seqs", 64, "--max-num-batched-tokens", 2048]
        parallel = ["-dp", replicas, "--enable-expert-parallel"]
        return run_plan(folder, "--chip", chip, *usual, *parallel, *flags)

    return plan


@pytest.mark.parametrize(
    ("chip", "ranks", "tokens", "buffer_mib", "sent_mib"),
    [
        ("a2", 16, 145, 512, 13.1),
        ("a2", 32, 72, 512, 13.6),
        ("a2", 64, 72, 512, 13.8),
        ("a3", 64, 68, 512, 13.8),
    ],
)
def test_a_decode_goes_by_mc2(plan, chip, ranks, tokens, buffer_mib, sent_mib):
    facts = plan(ranks, chip=chip)
    experts = facts["experts"]
    assert (experts["mc2_tokens"], experts["hccl_buffer_mib"]) == (tokens, buffer_mib)
    assert f"MC2 for steps of up to {tokens} tokens" in table(facts)
    assert f"{sent_mib} MiB a layer by MC2, to decode 64 tokens" in table(facts)


def test_the_buffer_grows_with_the_decodes_and_is_counted(plan):
    small, large = plan(32), plan(32, "--max-num-seqs", 128)
    assert large["experts"]["hccl_buffer_mib"] == 900
    grown = large["memory"]["activations_gib"] - small["memory"]["activations_gib"]
    assert grown >= 2 * (900 - 512) / 1024


@pytest.mark.parametrize("given", ["1", "451", "452"])
def test_a_small_buffer_grows_to_what_a_decode_needs(plan, monkeypatch, given):
    monkeypatch.setenv("HCCL_BUFFSIZE", given)
    experts = plan(32)["experts"]
    assert (experts["mc2_tokens"], experts["hccl_buffer_mib"]) == (64, 452)


def test_a_buffer_with_a_unit_is_refused(plan, monkeypatch):
    monkeypatch.setenv("HCCL_BUFFSIZE", "1G")
    assert "HCCL_BUFFSIZE=1G is not a whole number" in plan(32)


def test_a_large_buffer_costs_only_what_mc2_can_use(plan, monkeypatch):
    monkeypatch.setenv("HCCL_BUFFSIZE", "8192")
    large = plan(32)
    assert large["experts"]["mc2_tokens"] == 256  # The most that an A2 takes.
    buffer_mib = large["experts"]["hccl_buffer_mib"]
    assert buffer_mib < 2048
    monkeypatch.setenv("HCCL_BUFFSIZE", str(buffer_mib - 1))
    assert plan(32)["experts"]["mc2_tokens"] < 256


def test_a_large_buffer_costs_nothing_without_mc2(plan, monkeypatch):
    monkeypatch.setenv("VLLM_ASCEND_DISABLE_MC2", "1")
    unset = plan(32)
    monkeypatch.setenv("HCCL_BUFFSIZE", "8192")
    assert plan(32)["memory"] == unset["memory"]


def test_activations_do_not_grow_with_the_ranks(plan):
    first, *others = (plan(ranks)["memory"]["activations_gib"] for ranks in (16, 32, 64))
    assert max(others) <= first + 0.01


def test_a_large_budget_takes_more_slices_and_not_larger_ones(plan):
    # With all 128 heads on one card, the peak would be attention's.
    few_heads = ["--hf-overrides", '{"num_attention_heads": 8, "num_key_value_heads": 8}']

    def activations(replicas, budget):
        facts = plan(replicas, *few_heads, "--max-num-batched-tokens", budget)
        return facts["memory"]["activations_gib"]

    alone, gathered = (activations(ranks, 32768) - activations(ranks, 8192) for ranks in (1, 16))
    # One replica's experts take a whole step, and two steps at once would take twice as much.
    assert gathered < alone


@pytest.mark.parametrize(
    ("ranks", "reason"),
    [(4, "a token has 8 experts on only 4 ranks"), (12, "an A2's MC2 does not take 12 ranks")],
)
def test_it_says_why_rows_are_gathered(plan, ranks, reason):
    assert f"all-gather, since {reason}" in table(plan(ranks))


def test_mc2_can_be_turned_off(plan, monkeypatch):
    monkeypatch.setenv("VLLM_ASCEND_DISABLE_MC2", "1")
    facts = plan(16)
    assert facts["experts"]["hccl_buffer_mib"] == 0 and not facts["notes"]
    assert "26.3 MiB a layer by all-gather" in table(facts)


def test_one_replica_sends_no_rows(plan):
    assert plan(1, "-tp", 8)["experts"] is None
