"""The command that `plan` proposes for one that does not fit. The models are wide and shallow."""

import json
import shlex
import subprocess

import pytest

from tests.support.planning import plan_and_refusal, run_plan, write_config
from vllm_ascend.cli.plan import command as plan

QWEN3_32B = dict(hidden_size=5120, intermediate_size=25_600, head_dim=128)
QWEN3_32B |= dict(num_attention_heads=64, num_key_value_heads=8, max_position_embeddings=40_960)
SMALL = ["--max-num-seqs", "8", "--enforce-eager"]


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    """Its weights take 4.7 GiB, and a full request's cache 0.3."""
    folder = tmp_path_factory.mktemp("a model's $folder")
    write_config(folder, "qwen3", num_hidden_layers=2, **QWEN3_32B)
    return str(folder)


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    """Its experts take 18 GiB, and the other weights 1.3."""
    folder = tmp_path_factory.mktemp("moe")
    sizes = dict(num_hidden_layers=2, num_key_value_heads=4, head_dim=128)
    write_config(folder, "qwen3_moe", moe_intermediate_size=6144, **sizes)
    return str(folder)


def proposed(gib, *arguments):
    """The proposal, once its command has passed `plan`."""
    facts, refusal = plan_and_refusal("--card-gib", gib, *arguments)
    assert refusal
    proposal = facts["proposal"]
    vllm, serve, *words = shlex.split(proposal["command"])
    assert (vllm, serve) == ("vllm", "serve")
    checked = run_plan("--card-gib", gib, *words)
    assert checked["memory"]["full_length_requests"] == proposal["full_length_requests"] >= 1
    return proposal


def test_a_shell_reads_the_whole_output_as_the_corrected_command(dense, capsys):
    kept = ["--served-model-name", "it's $(mine); `too`", "--hf-overrides", '{"a": "b c\\n"}']
    given = [dense, "--max_num_batched_tokens=131072", *kept, *SMALL]
    assert plan.main(["--card-gib", "16", *given]) == 1
    output = capsys.readouterr().out
    output = output[output.index("# This fits on the same card, with --max-num-batched-tokens") :]
    script = f"vllm() {{ printf '%s\\0' \"$@\"; }}\n{output}"
    words = subprocess.check_output(["bash", "-c", script], text=True).split("\0")[:-1]
    assert words == ["serve", dense, *kept, *SMALL, "--max-num-batched-tokens", "16384"]
    assert run_plan("--card-gib", 16, *words[1:])["token_budget"] == 16384


def test_the_same_cards_come_before_shorter_requests_and_more_cards(dense):
    proposal = proposed(5.5, "-dp", 4, dense, "--data-parallel-size-local", 2, *SMALL)
    assert proposal["changes"] == {
        "--tensor-parallel-size": 2,
        "--data-parallel-size": 2,
        "--data-parallel-size-local": 1,
    }
    assert proposal["cards"] == proposal["given_cards"] == 4
    assert " -dp " not in proposal["command"]


def test_the_default_length_is_shortened_before_a_card_is_added(dense):
    longer = json.dumps({"max_position_embeddings": 2**20})
    proposal = proposed(10, dense, "--hf-overrides", longer, *SMALL)
    assert list(proposal["changes"]) == ["--max-model-len"]
    # A length that the user asked for is worth a card.
    proposal = proposed(10, dense, "--hf-overrides", longer, "--max-model-len", 2**20, *SMALL)
    assert proposal["changes"] == {"--tensor-parallel-size": 2}


def test_a_small_share_of_the_card_is_raised(dense):
    proposal = proposed(16, dense, "--gpu-memory-utilization", 0.3, *SMALL)
    assert proposal["changes"] == {"--gpu-memory-utilization": 0.92}


def test_a_large_hccl_buffer_goes_before_any_flag_changes(tmp_path, monkeypatch):
    write_config(tmp_path, "deepseek_v3", num_hidden_layers=2, first_k_dense_replace=1)
    arguments = ["--card-gib", 11, tmp_path, "-dp", 32, "--enable-expert-parallel", *SMALL]
    arguments += ["--max-model-len", 4096, "--max-num-batched-tokens", 2048]
    monkeypatch.setenv("HCCL_BUFFSIZE", "2048")
    facts, refusal = plan_and_refusal(*arguments)
    assert refusal and facts["proposal"]["changes"] == {"HCCL_BUFFSIZE": None}
    command = shlex.split(facts["proposal"]["command"])
    assert command == ["env", "-u", "HCCL_BUFFSIZE", "vllm", "serve", *map(str, arguments[2:])]
    monkeypatch.delenv("HCCL_BUFFSIZE")
    assert run_plan(*arguments)["memory"]["full_length_requests"] >= 1


def test_flags_override_a_file_whose_secrets_stay_in_it(dense, tmp_path):
    path = tmp_path / "serve.yaml"
    path.write_text("kv-cache-memory-bytes: 20G\napi-key: secret\n")
    proposal = proposed(16, dense, "--config", path, *SMALL)
    assert proposal["changes"] == {"--kv-cache-memory-bytes": None}
    assert "secret" not in proposal["command"]


def test_more_cards_get_even_shares_of_the_redundant_experts(moe):
    flags = ["-tp", 2, "--enable-expert-parallel", "--enable-eplb", "--eplb-config.window_size", 9]
    proposal = proposed(11, moe, *flags, "--eplb-config.num_redundant_experts", 2, *SMALL)
    assert (proposal["given_cards"], proposal["cards"]) == (2, 4)
    settings = json.loads(proposal["changes"]["--eplb-config"])
    assert settings == {"window_size": 9, "num_redundant_experts": 4}


def test_a_latent_cache_is_sharded_over_the_ranks_that_each_held_it_whole(tmp_path):
    sizes = dict(num_hidden_layers=3, max_position_embeddings=2**21)  # The layers are all dense.
    write_config(tmp_path, "deepseek_v3", **sizes)
    proposal = proposed(9, tmp_path, "-tp", 4, "--enable-expert-parallel", *SMALL)
    assert proposal["changes"] == {"--decode-context-parallel-size": 4}


def test_no_command_fits(dense, capsys):
    assert plan.main(["--card-gib", "0.05", dense, *SMALL]) == 1
    assert capsys.readouterr().out.endswith("# None of the commands that were tried fits.\n")
