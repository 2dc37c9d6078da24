"""The oldest triton-ascend that the kernels are checked with."""

import importlib.metadata
import re

OLDEST = "3.6.0.post4"


def _release(version: str) -> list[int]:
    """This avoids `packaging`, since `vllm-ascend check` must work in a broken environment."""
    return [int(number) for number in re.findall(r"(?:^|\.|post)(\d+)", version.split("+")[0])]


def refusal() -> str | None:
    """3.2.0 compiles some of vLLM's kernels wrongly with no error, and so may those after it."""
    try:
        installed = importlib.metadata.version("triton-ascend")
    except importlib.metadata.PackageNotFoundError:
        return None
    if _release(installed) >= _release(OLDEST):
        return None
    return f"triton-ascend is {installed}, and the plugin needs {OLDEST} or later"
