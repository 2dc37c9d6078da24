"""What a user may ask of the Mooncake store. It imports no connector."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vllm.config import VllmConfig
from vllm.distributed.mooncake_store import MooncakeStoreConfig, _parse_size

from vllm_ascend.errors import sentence_of
from vllm_ascend.transfer.offload_settings import prefix_caching_causes

NAME = "MooncakeStoreConnector"
FILE_VARIABLE = "MOONCAKE_CONFIG_PATH"
# The official plugin's keys, and vLLM's for the same things.
RENAMED = {"consumer_is_to_put": "save_decode_cache", "consumer_is_to_load": "enable_lookup"}
SERVED = {
    "backend",
    "cache_prefix",
    "enable_group_semantics",
    "enable_lookup",
    "load_async",
    "lookup_async",
    "lookup_prefetch_limit",
    "lookup_prefetch_ttl_s",
    "lookup_rpc_port",
    "lookup_timeout_s",
    "preferred_segment",
    "reuse_pd_transfer_engine",
    "save_decode_cache",
}
EQUAL_SIZES = "servers share blocks only at equal parallel sizes"
REFUSED = {
    "use_layerwise": "whole blocks are stored after each step",
    # vLLM would cut a block as if its heads came first, and ours are ordered by token.
    "store_tp_size": EQUAL_SIZES,
    "enable_store_tp_lcm": EQUAL_SIZES,
    "store_chunk_size": EQUAL_SIZES,
    "store_pp_size": EQUAL_SIZES,
    "custom_mem_pool": "its pools are NVIDIA's",
}


def adapt(settings: dict[str, Any]) -> None:
    extra = settings.get("kv_connector_extra_config", {})
    for theirs, vllms in RENAMED.items():
        if theirs in extra:
            extra[vllms] = extra.pop(theirs)


def refusals(settings: dict[str, Any], config: VllmConfig) -> Iterator[str]:
    extra = settings.get("kv_connector_extra_config", {})
    if str(backend := extra.get("backend", "mooncake")).lower() != "mooncake":
        yield (
            f'The store\'s backend {backend} is not supported. Use "backend": "mooncake", with a '
            f"mooncake_master and {FILE_VARIABLE}, or --kv-offloading-size for one server."
        )
    else:
        yield from _file_causes()
    for key, because in REFUSED.items():
        if extra.get(key):
            yield f"The store's {key} is not supported on Ascend: {because}. Remove it."
    if os.environ.get("ASCEND_ENABLE_USE_FABRIC_MEM") == "1":
        yield (
            "ASCEND_ENABLE_USE_FABRIC_MEM=1 is not supported beside the store: vLLM registers the "
            "cache and a buffer of its own, which that mode does not take. Unset it."
        )
    yield from prefix_caching_causes(NAME, config)


def _file_causes() -> Iterator[str]:
    path = os.environ.get(FILE_VARIABLE)
    if not path:
        yield f"The store needs a mooncake.json that names its master. Set {FILE_VARIABLE} to it."
        return
    try:
        store = MooncakeStoreConfig.from_file(path)
    except (OSError, ValueError, TypeError, AttributeError) as error:
        yield f"{FILE_VARIABLE} names {path}, which cannot be used: {sentence_of(error)}."
        return
    if not store.master_server_address:
        yield f'{path} names no master. Add "master_server_address": "HOST:PORT".'
    if not store.metadata_server:
        yield f'{path} has no metadata_server. Add "metadata_server": "P2PHANDSHAKE".'
    if json.loads(Path(path).read_text()).get("enable_ssd_offload"):
        yield f"enable_ssd_offload is not supported: the store is in memory. Remove it from {path}."

    # The official plugin lets these outrank the file, and vLLM does not read them.
    master = os.environ.get("MOONCAKE_MASTER")
    if master and master != store.master_server_address:
        yield f"MOONCAKE_MASTER is not read. Write it in {path}, as master_server_address."
    size = os.environ.get("MOONCAKE_GLOBAL_SEGMENT_SIZE")
    if size and _parse_size(size) != store.global_segment_size:
        yield (
            f"MOONCAKE_GLOBAL_SEGMENT_SIZE is not read. Write it in {path}, as global_segment_size."
        )


def notes(settings: dict[str, Any], config: VllmConfig) -> Iterator[str]:
    extra = settings.get("kv_connector_extra_config", {})
    for key in sorted(extra.keys() - SERVED - REFUSED.keys()):
        because = f": {EQUAL_SIZES}" if key.startswith("prefill_") else ""
        yield f"The store's {key} does nothing{because}."
    if not extra.get("load_async", True):
        yield "The store's load_async does nothing: blocks always load beside the running steps."
