"""Which saved results a run of `tune` may take for its own."""

import hashlib
import importlib.metadata
import json
import shlex
import shutil
from pathlib import Path

import pytest

import vllm_ascend
from vllm_ascend.cli.tune import folders
from vllm_ascend.cli.tune.arguments import share
from vllm_ascend.cli.tune.bench import Bench
from vllm_ascend.cli.tune.choice import OFF
from vllm_ascend.device.runtime import current_chip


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
    (old := tmp_path / hashlib.sha256(question.encode()).hexdigest()[:8]).mkdir()
    runs = {load: [{"output_throughput": 10.0 * load + n} for n in range(2)] for load in (1, 4)}
    for load, repeats in runs.items():
        for n, result in enumerate(repeats):
            (old / f"no-speculation.c{load}.r{n}.json").write_text(json.dumps(result))
    saved = {file: file.read_bytes() for file in old.iterdir()}

    fresh = Bench(arguments_of(), folder(), [1, 4], 2).folder
    assert fresh != old and folders.under_other_conditions(fresh) == [old]
    assert Bench(arguments_of(), folder(reuse=old), [1, 4], 2).measure(OFF) == runs
    assert saved == {file: file.read_bytes() for file in saved}
    with pytest.raises(ValueError, match="holds no results of this command"):
        folder("-tp 2", reuse=old)
