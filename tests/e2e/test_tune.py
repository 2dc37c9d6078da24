"""The manual's `vllm-ascend tune` on the demo, stopped twice and then finished."""

import os
import re
import shlex
import signal
import time
from pathlib import Path
from xml.etree import ElementTree

import psutil
import pytest

from tests.support.engine import EXACT
from tools.server import BIN, launch, serve

ROOT = Path(__file__).parents[2]
MANUAL = (ROOT / "docs/speculative-decoding.md").read_text().replace("\\\n", "")
ARGUMENTS = shlex.split(re.search(r"^\.venv/bin/vllm-ascend (.*)", MANUAL, re.MULTILINE)[1])
SETTINGS = (
    "no speculation",
    "K=4",
    "K=4 adaptive",
    "K=4 lookup",
    "K=15 lookup (4 drafted)",
    "no speculation, again",
)


def wait_for(tune, words):
    while words not in tune.log:
        assert tune.process.poll() is None
        time.sleep(0.1)


def stop_after(tune, words, how):
    wait_for(tune, "tokens/s")  # Now the server listens. After its last result, it may not.
    family = psutil.Process(tune.process.pid).children(recursive=True)
    sockets = [each for child in family for each in child.net_connections()]
    assert {each.laddr.ip for each in sockets if each.status == "LISTEN"} == {"127.0.0.1"}
    wait_for(tune, words)
    family += psutil.Process(tune.process.pid).children(recursive=True)
    tune.process.send_signal(how)
    tune.process.wait(120)
    assert psutil.wait_procs(family, timeout=120)[1] == []


@pytest.mark.nightly
@pytest.mark.timeout(2400)
def test_the_demo(tmp_path):
    # A shell's background job ignores SIGINT, and its children would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    command = str(BIN / "vllm-ascend"), *ARGUMENTS, "--output", str(tmp_path), "--api-key", "secret"
    command += "--goodput", "e2el:600000"
    options = dict(env={k: v for k, v in os.environ.items() if k != "VLLM_ASCEND_SIM"}, cwd=ROOT)
    with launch(*command, **options) as tune:
        stop_after(tune, "Concurrency 1, repeat 1", signal.SIGKILL)
    with launch(*command, **options) as tune:
        stop_after(tune, "Concurrency 4, repeat 2", signal.SIGINT)
        assert tune.process.returncode == 130 and "Traceback" not in tune.log
        assert "Concurrency 1, repeat 1" not in tune.log
    saved = {file: file.read_bytes() for file in tmp_path.glob("*/no-speculation*")}
    with launch(*command, **options) as tune:
        assert tune.process.wait() == 0
        said = tune.log

    assert len(saved) == 5 and saved == {file: file.read_bytes() for file in saved}  # With the log.
    rows = re.findall(r"^ +[14]  (\S.*?) +[\d.]+ ± (.*)", said, re.M)
    names = [name for name, _ in rows]
    assert [name for name in SETTINGS if names.count(name) != 2] == []
    for name, figures in rows:
        assert "-" not in figures  # Every latency was saved.
        assert (figures.count("%") > 1) == ("K" in name)  # One share is that within the limit.
    assert ("say nothing of a card" in said) == EXACT
    assert ElementTree.parse(*tmp_path.glob("*/chart.svg")).findall("{*}circle")
    program, subcommand, *flags = shlex.split(said.splitlines()[-1])
    assert flags[-2] == "--max-num-batched-tokens"
    with serve(*flags, program=(program, subcommand), cwd=ROOT) as server:
        assert server.metrics()["vllm:ascend_admitted_requests"] == 4
