"""Questions to the device and its driver."""

import functools
import importlib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

import torch

from vllm_ascend.device.chips import Chip, chip_of

DRIVER_VERSION_FILE = Path("/usr/local/Ascend/driver/version.info")
DEFAULT_HCCL_BUFFER_MIB = 200
_assumed_chip: ContextVar[Chip | None] = ContextVar("assumed_chip", default=None)


def load_torch_npu() -> None:
    # Eager prefills of every size would fragment fixed segments. The official plugin sets it too.
    os.environ.setdefault("PYTORCH_NPU_ALLOC_CONF", "expandable_segments:True")
    try:
        importlib.import_module("torch_npu")
    except (ImportError, OSError, RuntimeError) as error:
        raise RuntimeError(
            f"This machine has an Ascend card, but torch_npu does not load: {error}\n"
            "Install torch_npu 2.14.0 over the CPU build of torch 2.14.0, and run "
            "`source /usr/local/Ascend/ascend-toolkit/set_env.sh`. "
            "`vllm-ascend check` looks for the usual causes."
        ) from error


@contextmanager
def assuming(chip: Chip | None) -> Iterator[None]:
    """For planning on another machine: vLLM's hooks have no argument that could carry a chip."""
    token = _assumed_chip.set(chip)
    try:
        yield
    finally:
        _assumed_chip.reset(token)


def current_chip() -> Chip:
    if chip := _assumed_chip.get():
        return chip
    if not torch.npu.device_count():
        raise RuntimeError(
            "No NPU is visible. ASCEND_RT_VISIBLE_DEVICES "
            f"({os.environ.get('ASCEND_RT_VISIBLE_DEVICES')!r}) must list ids that exist, "
            "in ascending order and without spaces."
        )
    # Unlike get_soc_version, this leaves the runtime uninitialised, so the process may fork.
    return chip_of(torch.npu.get_device_name(0))


@functools.cache
def vector_cores() -> int:
    return torch.npu.get_device_properties(torch.npu.current_device()).vector_core_num


def card_memory() -> int:
    _, total = torch.accelerator.get_memory_info()
    return total


def driver_version(file: Path = DRIVER_VERSION_FILE) -> str | None:
    """The variable serves a container that lacks the file, and plans for another machine."""
    if stated := os.environ.get("VLLM_ASCEND_DRIVER_VERSION"):
        return stated
    if not file.exists():
        return None
    found = re.search(r"^Version=(\S+)", file.read_text(), re.MULTILINE)
    return found[1] if found else None


def hccl_uses_vector_cores() -> bool:
    return os.environ.get("HCCL_OP_EXPANSION_MODE") == "AIV"


def given_hccl_buffer_mib() -> int | None:
    text = os.environ.get("HCCL_BUFFSIZE")
    if not text:
        return None
    if not text.strip().isdecimal():
        raise ValueError(f"HCCL_BUFFSIZE={text} is not a whole number of MB. Unset it.")
    return int(text)


def hccl_buffer_mib() -> int:
    """That of each communicator but MC2's, for which the official tutorials export gigabytes.

    The official plugin gives its other communicators the default too.
    """
    given = given_hccl_buffer_mib()
    return DEFAULT_HCCL_BUFFER_MIB if given is None else min(given, DEFAULT_HCCL_BUFFER_MIB)


def mc2_is_disabled() -> bool:
    """For cabling that MC2 cannot use, which no call to the driver shows."""
    return os.environ.get("VLLM_ASCEND_DISABLE_MC2", "").lower() not in ("", "0", "false")


def attention_dtypes() -> tuple[torch.dtype, ...]:
    return torch.bfloat16, torch.float16
