"""What becomes of the connector's settings, the official plugin's among them."""

import importlib
import os
from collections.abc import Iterator
from typing import Any

from vllm import envs
from vllm.config import VllmConfig

NAME = "MooncakeConnector"
# Keys of kv_connector_extra_config that vLLM's connector reads.
SERVED = (
    "bootstrap_server_address",
    "device_name",
    "kv_lease_duration",
    "mooncake_protocol",
    "num_workers",
)
# Each has the values that are served, and what any other asks for.
REFUSED: dict[str, tuple[tuple[object, ...], str]] = {
    "transfer_mode": (("request",), "a transfer after each layer. Remove it"),
    "use_layerwise": (
        (False,),
        "a transfer after each layer. Remove it, and use a proxy that asks prefill first",
    ),
    "transfer_engine": (("te",), "Mooncake's TENT engine. Remove it"),
    "mamba_checkpoint_backoff": ((False,), "a decode server that prefills. Remove it"),
    "custom_mem_pool": ((False,), "a pool of CUDA's memory. Remove it"),
    "ascend_local_comm_res_path": (
        ("",),
        "a folder of endpoint files. Remove it, and give Mooncake its ASCEND_LOCAL_COMM_RES",
    ),
}
IGNORED = {
    "prefill": "the servers tell each other their sizes",
    "decode": "the servers tell each other their sizes",
    "use_ascend_direct": "Mooncake's build for cards always does",
    "enable_tiered_storage": "it is --kv-offloading-size that keeps blocks in host memory",
}

LEASE_SECONDS = 60
# Ascend Direct's own 3 s is less than the card's network may spend on retransmissions: 7 of 4.3 s
# at HCCL's defaults. The official plugin allows 3 s beyond those.
ASCEND_TIMEOUT_MS = 33_000


def refusals(settings: dict[str, Any], config: VllmConfig) -> Iterator[str]:
    extra = settings.get("kv_connector_extra_config", {})
    for key, (served, feature) in REFUSED.items():
        if key in extra and extra[key] not in served:
            yield f"{key!r} in kv_connector_extra_config is not supported: it asks for {feature}."
    lease = extra.get("kv_lease_duration", LEASE_SECONDS)
    if not isinstance(lease, int | float) or lease <= 0:
        yield f"kv_lease_duration is {lease!r}. Use a number of seconds above 0, without quotes."
    port = str(settings.get("kv_port", 1))
    highest = 65536 - config.parallel_config.data_parallel_size
    if not port.isdigit() or not 0 < int(port) <= highest:
        yield f"kv_port is {port}. Use a port from 1 to {highest}."


def notes(settings: dict[str, Any], config: VllmConfig) -> Iterator[str]:
    for key in settings.get("kv_connector_extra_config", {}):
        if key not in SERVED and key not in REFUSED:
            because = IGNORED.get(key, "MooncakeConnector has no such setting")
            yield f"{key!r} in kv_connector_extra_config is ignored: {because}."


def default_lease_seconds(role: str | None) -> int:
    """For how long a prefill server holds blocks after a decode server has last asked it to.

    Without a lease, each request of a dead decode server would hold its blocks for eight minutes.
    On a decode server this sets only how often it asks.
    """
    if role != "kv_consumer" and "VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT" in os.environ:
        return envs.VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT
    return LEASE_SECONDS


def write_timeout_seconds() -> int:
    """After this, Mooncake gives up a write. Call `prepare_worker` first."""
    return int(os.environ["MC_TRANSFER_TIMEOUT"])


def prepare_worker() -> None:
    """Mooncake reads its timeouts from the environment. vLLM would load it after the weights."""
    ascend_timeout_ms = os.environ.setdefault("ASCEND_TRANSFER_TIMEOUT", str(ASCEND_TIMEOUT_MS))
    # Mooncake's binding must wait for longer than its transport, or it returns in mid-write.
    os.environ.setdefault("MC_TRANSFER_TIMEOUT", str(int(ascend_timeout_ms) // 1000 + 2))
    try:
        importlib.import_module("mooncake.engine")
    except ImportError as error:
        raise ValueError(
            f"Mooncake cannot be loaded: {error}. Install mooncake-transfer-engine-npu, or without "
            "a card mooncake-transfer-engine-non-cuda, and the system's libibverbs."
        ) from error
