"""What a user may ask of offloading. It imports no connector."""

import json
from collections.abc import Iterator
from typing import Any

from vllm.config import VllmConfig
from vllm.utils.mem_constants import MiB_bytes

NAME = "OffloadingConnector"
SIZE = "cpu_bytes_to_use"
VLLMS_SPEC = "CPUOffloadingSpec"


def adapt(settings: dict[str, Any]) -> None:
    """The official plugin's tutorial names its own copy of vLLM's default."""
    extra = settings.get("kv_connector_extra_config", {})
    if extra.get("spec_name") == "NPUOffloadingSpec":
        del extra["spec_name"]
        extra.pop("spec_module_path", None)


def refusals(settings: dict[str, Any], config: VllmConfig) -> Iterator[str]:
    extra = settings.get("kv_connector_extra_config", {})
    if (spec := extra.get("spec_name", VLLMS_SPEC)) != VLLMS_SPEC:
        yield (
            f"Offloading with {spec} is not supported on Ascend. Remove spec_name and its "
            "settings, to offload to host memory, or use MooncakeStoreConnector."
        )
    if extra.get("canonical_layout"):
        yield "Offloading's canonical_layout is not supported on Ascend. Remove it."
    size = extra.get(SIZE)
    if not isinstance(size, int | float) or not MiB_bytes <= size < float("inf"):
        yield (
            f"Offloading needs at least 1 MiB of host memory, and {SIZE} is {json.dumps(size)}. "
            f"Give --kv-offloading-size in GiB, or {SIZE} as a number of bytes."
        )
    yield from prefix_caching_causes(NAME, config)


def prefix_caching_causes(name: str, config: VllmConfig) -> Iterator[str]:
    if config.model_config.is_hybrid and not config.cache_config.enable_prefix_caching:
        yield (
            f"{name} keeps a hybrid's states where the prefix cache does, and that is off. "
            "Pass --enable-prefix-caching."
        )
