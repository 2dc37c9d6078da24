"""Several connectors at once, which is also how --kv-offloading-size joins another."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict

from vllm.config import KVTransferConfig, VllmConfig
from vllm.utils.mem_constants import GiB_bytes

from vllm_ascend.transfer import offload_settings
from vllm_ascend.transfer.connectors import MULTI, Settings, settings_of

EXAMPLE = '"connectors": [{"kv_connector": ..., "kv_role": ...}, ...]'


def check_children(config: VllmConfig) -> None:
    """Nothing else can read the connectors until this has passed."""
    transfer = config.kv_transfer_config
    if transfer is None or transfer.kv_connector != MULTI:
        return
    children = transfer.kv_connector_extra_config.get("connectors")
    if not (children and isinstance(children, list) and all(map(_is_connector, children))):
        raise ValueError(f"{MULTI} needs {EXAMPLE} in its kv_connector_extra_config.")


def _is_connector(child: object) -> bool:
    return isinstance(child, dict) and {"kv_connector", "kv_role"} <= child.keys()


def causes(config: VllmConfig) -> Iterator[str]:
    counts = Counter(settings["kv_connector"] for settings in settings_of(config))
    for name, count in counts.items():
        if count > 1:
            yield f"{MULTI} lists {name} {count} times. List it once."


def adopt_offloading_size(config: VllmConfig) -> None:
    """vLLM would do this after our refusals, and in place of any connector that the user named."""
    size = config.cache_config.kv_offloading_size
    if size is None:
        return
    config.cache_config.kv_offloading_size = None
    extra = {offload_settings.SIZE: size * GiB_bytes}
    for settings in settings_of(config):
        if settings["kv_connector"] == offload_settings.NAME:
            settings.setdefault("kv_connector_extra_config", {}).update(extra)
            return

    offloading: Settings = dict(
        kv_connector=offload_settings.NAME, kv_role="kv_both", kv_connector_extra_config=extra
    )
    given = config.kv_transfer_config
    if given is None or given.kv_connector is None:
        given_fields = asdict(given) if given else {}
        config.kv_transfer_config = KVTransferConfig(**given_fields | offloading)
    elif given.kv_connector == MULTI:
        given.kv_connector_extra_config["connectors"].append(offloading)
    else:
        first = asdict(given)
        del first["engine_id"]  # It inherits its parent's, to which vLLM adds a data-parallel rank.
        given.kv_connector = MULTI
        given.kv_connector_module_path = None
        given.kv_connector_extra_config = {"connectors": [first, offloading]}
