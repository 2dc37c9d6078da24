"""vLLM's own tests of the kernels that we replace. As a pytest plugin, runs them on the NPU."""

import hashlib
import io
import re
import subprocess
import sys
import tarfile
import tomllib
import urllib.request
from importlib.metadata import version
from pathlib import Path

import pytest

import tests.conftest  # noqa: F401  (selects the card or the software NPU)
import vllm_ascend

FILES = [
    *(
        f"worker/test_gpu_{name}.py"
        for name in (
            "bad_words", "block_table", "gumbel_sample", "input_batch_v2", "logit_bias",
            "logits_processors", "rejection_sampler_chunking", "sampler_flags", "thinking_budget",
            "trace_replay",
        )
    ),
    *(
        f"spec_decode/test_{name}.py"
        for name in (
            "acceptance_estimator", "adaptive_verification", "dflash_prepare_inputs", "ngram_gpu",
            "rejection_sampler_utils", "synthetic_rejection_sampler_utils",
        )
    ),
]  # fmt: skip
EDITS = {
    r"(?<!\w)(current_platform\.is_cuda(_alike)?|torch\.cuda\.is_available)\(\)": "True",
    r'"cuda(:0)?"': '"npu"',
    r"\.double\(\)": ".float()",  # The tests' own arithmetic, on the device.
}
# Fewer trials. The thresholds follow from the number of trials, and no assertion changes.
SOFTWARE_EDITS = {
    r"(?m)^VOCAB_SIZE = 4096$": "VOCAB_SIZE = 256",
    r"(?m)^NARROW_NUM_TRIALS = 200_000$": "NARROW_NUM_TRIALS = 5000",
    r"num_tokens, k = 32768,": "num_tokens, k = 2048,",
    # The software NPU draws from the host's generator.
    r"torch\.get_device_module\(device\)(?=\.get_rng_state)": "torch",
}
# Patterns of test ids, by the reason why they do not apply.
NOT_APPLICABLE = {
    "the plugin refuses watermarking": r"watermark|test_repeated_\w*context",
    "it calls vLLM's CUDA router": r"controls_moe_routing",
    "the NPU has no fp64": (
        r"uniform64|target_distribution\[True|first_nan_and_maximum\[dtype1|bitwise_identical\[True"
    ),
}
NOT_ON_A_CPU = {
    "it draws a billion random numbers or more": (
        r"matches_target_distribution|full_vocab_distribution|separate_noise_stream"
        r"|zero_count_tokens|single_nonzero_token|multiple_of_block\[4097"
    ),
    "its fixed tolerance needs all of its 40,960 trials": (
        r"test_synthetic_rejection_sample\[.*rates[0167]\]"
    ),
}


def download(folder, model):
    """Writes the tests of the installed release, from the index that uv is configured with.

    `model` stands in for the one whose configuration they would fetch from a hub.
    """
    lock = subprocess.run(
        [sys.executable, "-m", "uv", "pip", "compile", "-", "--no-deps", "--format", "pylock.toml"],
        input=f"vllm=={version('vllm').partition('+')[0]}",
        capture_output=True,
        text=True,
        check=True,
    )
    (package,) = tomllib.loads(lock.stdout)["packages"]
    with urllib.request.urlopen(package["sdist"]["url"]) as response:
        content = response.read()
    assert hashlib.sha256(content).hexdigest() == package["sdist"]["hashes"]["sha256"]
    edits = EDITS | {"facebook/opt-125m": model}
    if vllm_ascend.software_chip():
        edits |= SOFTWARE_EDITS
    with tarfile.open(fileobj=io.BytesIO(content)) as archive:
        for name in FILES:
            text = archive.extractfile(f"vllm-{package['version']}/tests/v1/{name}").read().decode()
            for pattern, replacement in edits.items():
                text = re.sub(pattern, replacement, text)
            (folder / Path(name).name).write_text(text)


def pytest_sessionstart():
    from vllm_ascend import patches
    from vllm_ascend.kernels.runner import overrides

    patches.apply(*patches.IN_WORKER)
    overrides.register()


def pytest_collection_modifyitems(items):
    reasons = dict(NOT_APPLICABLE)
    if vllm_ascend.software_chip():
        reasons |= NOT_ON_A_CPU
    for item in items:
        for reason, pattern in reasons.items():
            if re.search(pattern, item.name):
                item.add_marker(pytest.mark.skip(f"not applicable: {reason}"))
