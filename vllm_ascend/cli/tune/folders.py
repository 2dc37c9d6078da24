"""Where results are kept. They are reused only for the same question, under the same conditions."""

import hashlib
import importlib.metadata
import json
import os
import re
from pathlib import Path

from vllm import envs

import vllm_ascend
from vllm_ascend.cli.check.installation import versions
from vllm_ascend.cli.serve_arguments import take
from vllm_ascend.cli.tune.arguments import LISTENING, Arguments
from vllm_ascend.device.runtime import current_chip

# Those of CANN, torch_npu, Triton and the host's threads. vLLM lists its own.
VARIABLES = re.compile(
    r"(ACL|ACLNN|ASCEND|HCCL|P2P_HCCL|PYTORCH_NPU|TORCH_NPU|TRITON|OMP|VLLM_ASCEND)_.*"
    r"|TASK_QUEUE_ENABLE|PER_STREAM_QUEUE|CPU_AFFINITY_CONF|COMBINED_ENABLE|INF_NAN_MODE_ENABLE"
    r"|MULTI_STREAM_MEMORY_REUSE|STREAMS_PER_DEVICE|LD_PRELOAD"
)
# Secrets, and what may differ between two runs without changing a time.
LEFT_OUT = re.compile(r".*_(KEY|KEY_ID|TOKEN|SECRET|PORT|BUFFER_NAME)|VLLM_LOGGING_.*")


def choose(arguments: Arguments, output: Path, reuse: Path | None) -> Path:
    question = _question(arguments)
    if reuse is None:
        return output / f"{question}-{_digest(json.dumps(conditions()).encode())}"
    if not reuse.is_dir() or not reuse.resolve().name.startswith(question):
        raise ValueError(
            f"{reuse} holds no results of this command. Give the arguments that it was measured "
            "with, on the same chip and vLLM, or drop --reuse."
        )
    return reuse


def under_other_conditions(folder: Path) -> list[Path]:
    """The folders beside this one that answer the same question."""
    question = folder.resolve().name.partition("-")[0]
    return sorted(other for other in folder.parent.glob(f"{question}*") if other != folder)


def conditions() -> dict[str, object]:
    """What can change a time besides the command."""
    package = Path(vllm_ascend.__file__).parent
    environment = {
        name: value
        for name, value in sorted(os.environ.items())
        if (name in envs.environment_variables or VARIABLES.fullmatch(name))
        and not LEFT_OUT.fullmatch(name)
    }
    return {
        "versions": versions(),
        # An install from a checkout changes without a new version.
        "source": _digest(*(file.read_bytes() for file in sorted(package.rglob("*.py")))),
        "environment": environment,
    }


def _question(arguments: Arguments) -> str:
    machine = current_chip().name, vllm_ascend.software_chip(), importlib.metadata.version("vllm")
    _, serve = take(arguments.serve, LISTENING)
    question = machine, serve, arguments.draft, arguments.bench
    parts = [json.dumps(question, sort_keys=True).encode()]
    dataset = arguments.client.dataset_path
    if dataset and os.path.isfile(dataset):
        parts.append(Path(dataset).read_bytes())
    return _digest(*parts)


def _digest(*parts: bytes) -> str:
    return hashlib.sha256(b"".join(parts)).hexdigest()[:8]
