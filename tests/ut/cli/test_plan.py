import json
import os
import subprocess

import pytest

from tests.support.checkpoints import edit_config
from tests.support.planning import run_plan
from tools.server import BIN
from vllm_ascend.cli.plan import command as plan


@pytest.fixture
def flags(checkpoints, target, deep_target, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    speculation = json.dumps(checkpoints.speculation("dflash", target, tokens=8))
    return [deep_target, "-tp", "2", "--speculative_config", speculation]


def test_the_command_needs_neither_card_nor_weights(flags):
    env = {name: value for name, value in os.environ.items() if name != "VLLM_ASCEND_SIM"}
    budget = ["--max-num-seqs", "256", "--max-num-batched-tokens", "2048"]
    command = [BIN / "vllm-ascend", "plan", "--json", *flags, *budget, "--chip", "A3"]
    facts = json.loads(subprocess.run(command, env=env, stdout=subprocess.PIPE, check=True).stdout)
    assert (facts["chip"], facts["admitted_requests"]) == ("Atlas A3", 227)
    assert facts["limits"][0]["remedy"].startswith("Drop --max-num-batched-tokens: the default")
    assert facts["memory"]["card_gib"] == pytest.approx(60.96)
    assert facts["batches"][-1] == {"requests": 227, "rows": 2043, "graph_rows": 2043}


def test_the_table(flags, capsys):
    assert plan.main([*flags, "-cc", '{"max_cudagraph_capture_size": 128}']) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "Admitted requests 256 of 256" in lines
    assert any(line.startswith("Pieces 1235, for steps of 1, 2, 4, 8, 16,") for line in lines)
    assert "Each card may use 56.08 GiB of 60.96" in lines
    labelled = [line.split()[0] for line in lines if line.endswith("GiB, estimated")]
    assert labelled == ["Activations", "Graphs", "KV"]
    assert any("trained on blocks of 4, which give 3 draft tokens" in line for line in lines)
    assert "15-256 135-2304 eager -" in lines
    assert any("graphs for only 14 of 256" in line for line in lines)


def test_the_servers_notes_are_shown(flags, tmp_path, capsys):
    unlisted = edit_config(flags[0], tmp_path, architectures=["Ernie4_5ForCausalLM"])
    assert plan.main([str(unlisted), "--additional-config", '{"enable_cpu_binding": true}']) == 0
    family, setting = capsys.readouterr().out.splitlines()[-2:]
    assert family.startswith("Note: Ernie4_5ForCausalLM is unverified on Ascend")
    assert setting.startswith("Note: 'enable_cpu_binding'") and setting.endswith("--numa-bind.")


def test_a_refusal_is_one_line(flags, capsys):
    assert plan.main([*flags, "--dtype", "float32"]) == 1
    assert capsys.readouterr().err.splitlines()[-1] == (
        "`vllm serve` would refuse this: --dtype float32 is not supported on Ascend. "
        "Use bfloat16 or float16."
    )


@pytest.mark.parametrize("parser", ["qwen3", "deepseek_r1"])
def test_a_reasoning_parser_needs_no_tokenizer(target, tmp_path, parser):
    facts = run_plan(edit_config(target, tmp_path), "--reasoning-parser", parser)
    assert facts["admitted_requests"] == 256


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["--reasoning-parser", "qwen33"], "qwen33"),
        (["--enable-auto-tool-choice"], "requires --tool-call-parser"),
        (["--max-num-seq5", "3"], "unrecognized arguments: --max-num-seq5"),
        (["--gpu-memory-utilization", "92"], "gpu_memory_utilization is 92.0: Input should be"),
        (["--config", "a.yaml", "--config", "b.yaml"], "More than one config file"),
    ],
)
def test_what_the_server_checks_in_its_arguments(deep_target, arguments, named):
    assert named in run_plan(deep_target, *arguments)


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("", "must hold settings"),
        ("max-num-seqs:64", "must hold settings"),
        ("- max-num-seqs: 64", "must hold settings"),
        ("max-num-seqs: [64", "is not YAML"),
        ("max-num-seqs: 64\ntokenizer-mode: auto\ndtype:", "gives no value for dtype."),
        ("speculative-config:\n  method:", "gives no value for speculative-config.method."),
        ("model:\nmax-num-seqs: 64", "gives no value for model."),
    ],
)
def test_a_faulty_settings_file(target, tmp_path, text, named):
    (file := tmp_path / "serve.yaml").write_text(text)
    model = [] if text.startswith("model") else [target]
    assert f"{file} {named}" in run_plan(*model, "--config", file)


def test_a_settings_file_as_windows_saves_it(target, tmp_path):
    text = f"\ufeffmodel: {target}\r\nmax_num_seqs: 64\r\nrevision:\r\n"
    (file := tmp_path / "serve.yaml").write_bytes(text.encode())
    assert run_plan("--config", file)["admitted_requests"] == 64


def test_a_schedule_that_vllm_drops(checkpoints):
    target = checkpoints.target("qwen3_moe")
    schedule = {"num_speculative_tokens_per_batch_size": [[1, 4, 3], [5, 256, 1]]}
    speculation = json.dumps(checkpoints.speculation("dflash", target, **schedule))
    assert run_plan(target, "--speculative-config", speculation)["limits"] == []
    (limit,) = run_plan(target, "--speculative-config", speculation, "-dp", 2)["limits"]
    assert limit["binds"].endswith("per_batch_size, so every batch drafts 3 tokens.")
