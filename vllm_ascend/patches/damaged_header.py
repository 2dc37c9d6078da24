"""Names a safetensors file whose header is damaged.

Cause: vLLM reads the headers while it builds the configuration, and its errors name no file.
Remove when they do.
"""

import struct
from os import PathLike
from typing import Any

from vllm.transformers_utils import config

read_header = config.parse_safetensors_file_metadata


def _read_sound_header(path: str | PathLike) -> dict[str, Any]:
    try:
        return read_header(path)
    except (struct.error, ValueError, MemoryError, OverflowError):
        from vllm_ascend.checkpoints.tensors import check_files  # It imports vLLM's layers.

        check_files([str(path)])
        raise


def apply() -> None:
    config.parse_safetensors_file_metadata = _read_sound_header
