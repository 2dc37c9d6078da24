"""From a command line to the settings and the servers' flags."""

import json
import shlex
import signal

import pytest

from vllm_ascend.cli.serve_arguments import read
from vllm_ascend.cli.tune import command as tune
from vllm_ascend.cli.tune.arguments import share
from vllm_ascend.cli.tune.choice import OFF, Setting
from vllm_ascend.cli.tune.search import plan, usual_tokens

DRAFT = """--speculative-config '{"model": "D", "num_speculative_tokens": 5}'"""


@pytest.mark.parametrize(
    "speculation",
    [
        DRAFT,
        """--speculative_config='{"model": "D", "num-speculative-tokens": 5}'""",
        """-sc '{"model": "D", "enable_adaptive_verification": true}' --spec-tokens 5""",
        "--speculative-config.model D --speculative-config.num_speculative_tokens=5",
        "--spec-model D --spec-tokens 5",
        "--config FILE",
    ],
)
def test_each_way_to_name_a_draft(tmp_path, speculation):
    (file := tmp_path / "serve.yaml").write_text("speculative-config: {model: D}\nspec-tokens: 5\n")
    line = f"M {speculation} --top_k -1 -tp 2 --temperature=0.6 --seed 3".replace("FILE", str(file))
    arguments = share(shlex.split(line))
    assert arguments.serving(OFF) == ["M", "-tp", "2", "--seed", "3"]
    *_, flag, value = arguments.serving(Setting(tokens=2))
    assert (flag, json.loads(value)) == (
        DRAFT.split()[0],
        {"model": "D", "num_speculative_tokens": 2},
    )
    client = arguments.client
    assert (arguments.given_tokens, client.top_k, client.temperature) == (5, -1, 0.6)


def test_a_given_lookup_is_tuned_like_the_rest():
    options = {"lookup": True, "draft_tokens": 3}
    given = {"method": "mtp", "num_speculative_tokens": 15, "speculator_options": options}
    arguments = share(["M", "--speculative-config", json.dumps(given)])
    assert arguments.given_tokens == 3
    assert json.loads(arguments.serving(Setting(lookup=True, tokens=15, drafted=3))[-1]) == given
    assert "lookup" not in arguments.serving(Setting(tokens=3))[-1]


@pytest.mark.parametrize(
    ("kind", "given", "expected"),
    [("dflash", 9, [3, 1]), ("ngram", 15, [15, 7, 3, 1]), ("ngram", None, [4, 2, 1])],
)
def test_k_stops_at_the_trained_block(checkpoints, target, kind, given, expected):
    speculation = json.dumps(checkpoints.speculation(kind, target, tokens=1))
    spec = read([target, "--speculative-config", speculation])[1].speculative_config
    assert usual_tokens(spec, given) == expected


def test_what_cannot_be_timed_says_why(checkpoints):
    target = checkpoints.target("qwen3_moe")
    flags = shlex.split("--max-num-seqs 4 --max-num-batched-tokens 16 -dp 2 --spec-model")
    arguments = share([target, *flags, checkpoints.draft("dflash", target)])
    tiered = Setting(((1, 2, 3), (3, 4, 0)), tokens=3)
    served, refused, dropped = plan(arguments, [Setting(tokens=7), Setting(tokens=16), tiered])
    assert (served["budget"], served["admitted_requests"]) == (16, 2)
    assert "would refuse it" in refused and "drops a schedule" in dropped


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "Name the draft"),
        ("DRAFT --temprature 0", "unrecognized arguments: --temprature"),
        ("DRAFT --max-concurrency 4", "Use --concurrency"),
        ("DRAFT --goodput 500", "For example: --goodput ttft:500"),
        ("DRAFT --goodput itl:5", "Invalid metric name"),
        ("DRAFT --reuse .", "holds no results of this command"),
        ("DRAFT --nnodes 2", "Drop --nnodes"),
        ("DRAFT --dataset-path absent.json", "needs a --dataset-name"),
        ("DRAFT --dataset-name sharegpt --dataset-path absent.json", "cannot read absent.json"),
        ("DRAFT --kv-cache-dtype fp8", "not supported on Ascend"),
    ],
)
def test_bad_input_starts_nothing(
    checkpoints, target, tmp_path, monkeypatch, capsys, flags, message
):
    monkeypatch.setattr("os.environ", dict(tune.os.environ))
    draft = shlex.join(["--spec-model", checkpoints.draft("dflash", target)])
    line = [target, *shlex.split(flags.replace("DRAFT", draft)), "--output", f"{tmp_path}/results"]
    before = signal.getsignal(signal.SIGTERM)
    try:
        assert tune.main(line) == 1
    finally:
        signal.signal(signal.SIGTERM, before)
    assert message in capsys.readouterr().err and not any(tmp_path.iterdir())
