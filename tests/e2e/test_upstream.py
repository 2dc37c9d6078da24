"""vLLM's own sampler, rejection and draft-input tests pass on our replacements."""

import os
import subprocess
import sys
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.support import upstream

ROOT = Path(__file__).parents[2]


def outcome(case):
    if (skipped := case.find("skipped")) is not None:
        return skipped.get("message")
    return "passed" if case.find("failure") is case.find("error") is None else "failed"


@pytest.mark.nightly
@pytest.mark.timeout(3600)
def test_vllms_tests_pass(checkpoints, tmp_path, capsys):
    upstream.download(tmp_path, checkpoints.target())
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", upstream.__name__, "--junitxml=report.xml"],
        cwd=tmp_path,
        # Their tensors have types that no engine uses, so they stay out of the trace.
        env=os.environ
        | {"PYTHONPATH": str(ROOT), "VLLM_ASCEND_SIM_TRACE": "", "HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
    )
    assert (tmp_path / "report.xml").exists(), run.stderr[-8000:]
    cases = list(ElementTree.parse(tmp_path / "report.xml").iter("testcase"))
    counts = Counter(map(outcome, cases))
    with capsys.disabled():
        print("\nvLLM's tests:", *(f"{n:5} {what}" for what, n in counts.most_common()), sep="\n")
    assert run.returncode == 0, run.stdout[-8000:]
    assert all(what == "passed" or what.startswith("not applicable: ") for what in counts)
    passing = {case.get("classname").split(".")[0] for case in cases if outcome(case) == "passed"}
    assert passing == {Path(name).stem for name in upstream.FILES}
