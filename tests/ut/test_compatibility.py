"""Other releases of vLLM, made from the installed one by links and a few edited files."""

import os
import subprocess
import sys

import httpx
import pytest

from tools import seams
from tools.server import BIN, serve
from vllm_ascend import compatibility

INSTALLED = compatibility.vllm_folder()
RUNNER = "v1/worker/gpu/model_runner.py"
RENAMED = RUNNER, "def postprocess_sampled(", "def after_sampling("
HARMLESS = RUNNER, "class BatchReqState(", "def new(): ...\n\n\nclass BatchReqState("


def release(root, version, *edits):
    """Returns an environment in which it is the one installed."""
    subprocess.run(["cp", "--recursive", "--symbolic-link", INSTALLED, root], check=True)
    for name, old, new in edits:
        text = (file := root / "vllm" / name).read_text()
        assert old in text
        file.unlink()
        file.write_text(text.replace(old, new, 1))
    (metadata := root / f"vllm-{version}.dist-info").mkdir()
    (metadata / "METADATA").write_text(f"Name: vllm\nVersion: {version}\n")
    return os.environ | {"PYTHONPATH": os.pathsep.join([str(root), *sys.path])}


def run(env, program, *arguments):
    return subprocess.run([BIN / program, *arguments], env=env, capture_output=True, text=True)


def test_the_list_is_what_the_package_uses():
    assert compatibility.SEAMS.read_text() == seams.seams(), "Run `make seams`."


def test_the_installed_vllm_has_it_all():
    assert [*compatibility.changes(INSTALLED)] == []


def test_each_kind_of_change_is_named(tmp_path):
    edits = {
        "GPUModelRunner.postprocess_sampled is gone": RENAMED,
        "Worker.init_device takes (self, index) in place of (self)": (
            *("v1/worker/gpu_worker.py", "def init_device(self", "def init_device(self, index"),
        ),
        "_apply_grammar_bitmask_kernel takes (logits_stride, logits_ptr,": (
            "v1/worker/gpu/structured_outputs.py",
            "    logits_ptr,\n    logits_stride,",
            "    logits_stride,\n    logits_ptr,",
        ),
        "BaseModelLoader.create_model is gone": (
            *("model_executor/model_loader/base_loader.py", "def create_model(", "def create("),
        ),
        "InputBatch.decode_graph_eligible is gone": (
            *("v1/worker/gpu/input_batch.py", "decode_graph_eligible: bool", "eligible: bool"),
        ),
        "CacheConfig.use_replayssm is gone": ("config/cache.py", "use_replayssm: bool", "on: bool"),
        "mem_utils.format_gib is gone": ("utils/mem_utils.py", "def format_gib(", "def gib("),
    }
    release(tmp_path, "0.36.1", *edits.values())
    found = [*compatibility.changes(tmp_path / "vllm")]
    assert [wanted for wanted in edits if not any(wanted in change for change in found)] == []
    assert [change for change in found if not any(wanted in change for wanted in edits)] == []


@pytest.mark.parametrize(
    ("version", "edits", "cause"),
    [
        ("0.36.3.post1+empty", [HARMLESS], None),
        ("0.36.0.post1", [RENAMED], "GPUModelRunner.postprocess_sampled is gone"),
        ("0.360.0", [], "it needs 0.36.x"),
    ],
)
def test_which_releases_serve(tmp_path, version, edits, cause):
    code = "from vllm_ascend.compatibility import refusal; print(refusal())"
    said = run(release(tmp_path, version, *edits), "python", "-c", code).stdout
    assert f"vLLM {version}: " in said and cause in said if cause else said == "None\n"


@pytest.mark.parametrize(
    ("version", "edits", "cause"),
    [
        ("0.36.1", [RENAMED], "postprocess_sampled is gone"),
        pytest.param("0.37.0", [], "it needs 0.36.x", marks=pytest.mark.nightly),
    ],
)
def test_a_refusal_is_one_sentence_and_the_version_answers(tmp_path, target, version, edits, cause):
    env = release(tmp_path, version, *edits)
    answer = run(env, "vllm", "--version")
    assert answer.returncode == 0 and answer.stdout.splitlines()[-1] == version
    served = run(env, "vllm", "serve", target, "--host", "127.0.0.1", "--port", "0")
    sentence = served.stderr.splitlines()[-1]
    assert served.returncode == 1 and "Traceback" not in served.stdout + served.stderr
    assert sentence.startswith(f"vllm-ascend-spec cannot serve on vLLM {version}: ")
    assert cause in sentence
    checked, planned = run(env, "vllm-ascend", "check"), run(env, "vllm-ascend", "plan", target)
    assert checked.returncode == planned.returncode == 1
    assert sentence in checked.stdout and planned.stderr == f"{sentence}\n"


@pytest.mark.nightly
def test_a_patch_release_serves_and_passes_the_check(tmp_path, target):
    env = release(tmp_path, "0.36.1", HARMLESS)
    checked = run(env, "vllm-ascend", "check", "--only", "swiglu")
    assert checked.returncode == 0 and "0.36.1" in checked.stdout
    with serve(target, "--max-num-seqs", "2", "--kv-cache-memory-bytes", "512M", env=env) as server:
        body = {"prompt": "Hi", "max_tokens": 4, "ignore_eos": True}
        reply = httpx.post(f"{server.url}/v1/completions", json=body, timeout=300)
        assert reply.json()["usage"]["completion_tokens"] == 4
        assert server.metrics()["vllm:ascend_steps_total"] >= 4
