"""Which saved results a run of `tune` may take for its own."""

import hashlib
import importlib.metadata
import json
import re
import shlex
import shutil
from pathlib import Path

import pytest

import vllm_ascend
from vllm_ascend.cli.tune import folders, report
from vllm_ascend.cli.tune.arguments import share
from vllm_ascend.cli.tune.bench import Bench
from vllm_ascend.cli.tune.choice import OFF, Setting
from vllm_ascend.device.runtime import current_chip

# What release 0.1.0 saved for the manual's example, on a busy machine without a card.
FIRST_RELEASE = Path(__file__).parents[3] / "data/tune-0.1.0"


def arguments_of(flags=""):
    return share(shlex.split(f"M --spec-model D {flags}"))


@pytest.fixture
def folder(tmp_path):
    return lambda flags="", reuse=None: folders.choose(arguments_of(flags), tmp_path, reuse)


def test_another_question_starts_afresh(folder, tmp_path):
    def prompts(text):
        (tmp_path / "chats.json").write_text(text)
        return folder(f"--dataset-name sharegpt --dataset-path {tmp_path}/chats.json")

    assert folder() == folder("--port 1")
    others = folder(), folder("-tp 2"), folder("--top-k 5"), prompts("Hello"), prompts("Goodbye")
    assert len(set(others)) == len(others)


@pytest.mark.parametrize(
    ("name", "value", "changes_times"),
    [
        ("HCCL_OP_EXPANSION_MODE", "AIV", True),
        ("HCCL_BUFFSIZE", "1024", True),
        ("TASK_QUEUE_ENABLE", "0", True),
        ("PYTORCH_NPU_ALLOC_CONF", "max_split_size_mb:250", True),
        ("VLLM_USE_BREAKABLE_CUDAGRAPH", "0", True),
        ("VLLM_API_KEY", "another", False),
        ("VLLM_OBJECT_STORAGE_SHM_BUFFER_NAME", "another", False),
        ("SSH_TTY", "another", False),
    ],
)
def test_variables(folder, monkeypatch, name, value, changes_times):
    before = folder()
    monkeypatch.setenv(name, value)
    assert (folder() != before) == changes_times


def test_another_version_or_checkout_starts_afresh(folder, tmp_path, monkeypatch):
    before = folder()
    (release := tmp_path / "site/vllm_ascend_spec-99.dist-info").mkdir(parents=True)
    (release / "METADATA").write_text("Name: vllm-ascend-spec\nVersion: 99\n")
    monkeypatch.syspath_prepend(release.parent)
    upgraded = folder()

    package = shutil.copytree(Path(vllm_ascend.__file__).parent, tmp_path / "checkout")
    monkeypatch.setattr(vllm_ascend, "__file__", str(package / "__init__.py"))
    assert folder() == upgraded != before
    (package / "deployment/defaults.py").write_text("")
    assert folder() not in (before, upgraded)


def test_the_first_releases_results_are_kept_and_open_whole(folder, tmp_path):
    """Release 0.1.0 named a folder by this digest alone, and did not record its variables."""
    machine = current_chip().name, vllm_ascend.software_chip(), importlib.metadata.version("vllm")
    question = json.dumps([machine, ["M"], {"model": "D"}, []], sort_keys=True)
    old = tmp_path / hashlib.sha256(question.encode()).hexdigest()[:8]
    shutil.copytree(FIRST_RELEASE, old)
    saved = {file: file.read_bytes() for file in old.iterdir()}

    fresh = Bench(arguments_of(), folder(), [1, 4], 2).folder
    assert fresh != old and folders.under_other_conditions(fresh) == [old]
    bench = Bench(arguments_of(), folder(reuse=old), [1, 4], 2)
    settings = OFF, Setting(tokens=4), Setting(adaptive=True, tokens=4)
    results = {setting: bench.measure(setting) for setting in settings}
    opened = [run for runs in results.values() for repeats in runs.values() for run in repeats]
    assert sorted(json.dumps(run).encode() for run in opened) == sorted(saved.values())
    # That release printed these figures for K = 4 at a concurrency of 4.
    row = r"4  K=4 +1\.2 ± 0\.2 +0\.39× .* 2417\.0 .* 16%  3%  3%  0%"
    assert re.search(row, report.table(results, results[OFF]))
    assert saved == {file: file.read_bytes() for file in saved}
    with pytest.raises(ValueError, match="holds no results of this command"):
        folder("-tp 2", reuse=old)
