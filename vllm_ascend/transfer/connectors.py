"""The table of served connectors. Any process may import this, so it imports no connector."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from vllm.config import VllmConfig

from vllm_ascend.transfer import offload_settings, store_settings
from vllm_ascend.transfer.mooncake import settings as mooncake

MULTI = "MultiConnector"
OUR_PACKAGE = "vllm_ascend."  # The official plugin's too, whose tutorials name modules in it.

# One connector's part of --kv-transfer-config, with the keys of KVTransferConfig. A child of
# MultiConnector has only those that the user gave.
Settings = dict[str, Any]
Sentences = Callable[[Settings, VllmConfig], Iterator[str]]


def _nothing(settings: Settings, config: VllmConfig) -> Iterator[str]:
    return iter(())


@dataclass(frozen=True)
class Connector:
    name: str  # As vLLM calls it.
    aliases: tuple[str, ...] = ()  # As the official plugin does.
    module: str | None = None  # Holds our subclass, under the same name, if it needs one.
    refusals: Sentences = _nothing  # Why it cannot run with these settings.
    notes: Sentences = _nothing  # Which of them do nothing.
    prepare_worker: Callable[[], None] | None = None  # Runs before the weights load.
    adapt: Callable[[Settings], None] | None = None  # Puts the official plugin's in vLLM's words.


CONNECTORS = (
    Connector(
        name=mooncake.NAME,
        aliases=("MooncakeConnectorV1", "MooncakeConnectorV2", "MooncakeHybridConnector"),
        module=f"{__package__}.mooncake.connector",
        refusals=mooncake.refusals,
        notes=mooncake.notes,
        prepare_worker=mooncake.prepare_worker,
    ),
    Connector(
        name=offload_settings.NAME,
        module=f"{__package__}.offload",
        refusals=offload_settings.refusals,
        adapt=offload_settings.adapt,
    ),
    Connector(
        name=store_settings.NAME,
        aliases=("AscendStoreConnector", "MooncakeConnectorStoreV1"),
        module=f"{__package__}.store",
        refusals=store_settings.refusals,
        notes=store_settings.notes,
        prepare_worker=mooncake.prepare_worker,
        adapt=store_settings.adapt,
    ),
)
# What to use in place of a connector that is not served.
REPLACEMENTS = {
    "MooncakeLayerwiseConnector": f"{mooncake.NAME}, with a proxy that asks prefill first",
    "MooncakePushConnector": f"{mooncake.NAME}, with a proxy that asks prefill first",
    "MooncakePullConnector": mooncake.NAME,
    "MooncakeD2RHConnectorV1": mooncake.NAME,
    "NixlConnector": mooncake.NAME,
    "LMCacheAscendConnector": store_settings.NAME,
    "LMCacheConnectorV1": store_settings.NAME,
    "UCMConnector": store_settings.NAME,
    "PreemptOffloadConnector": "--kv-offloading-size",
    "RecomputeCPUOffloadConnector": "--kv-offloading-size",
    "SimpleCPUOffloadConnector": "--kv-offloading-size",
    MULTI: "one list of connectors, with none inside another",
}


def settings_of(config: VllmConfig) -> list[Settings]:
    """Each connector's, with MultiConnector's children in its place. Changing them takes effect."""
    transfer = config.kv_transfer_config
    if transfer is None or transfer.kv_connector is None:
        return []
    if transfer.kv_connector == MULTI:
        return transfer.kv_connector_extra_config.get("connectors", [])
    return [vars(transfer)]


def connector_of(settings: Settings) -> Connector | None:
    """None if it is not served, which includes a class from somebody else's module."""
    module = settings.get("kv_connector_module_path")
    if module and not module.startswith(OUR_PACKAGE):
        return None
    for connector in CONNECTORS:
        if settings.get("kv_connector") in (connector.name, *connector.aliases):
            return connector
    return None


def adopt(config: VllmConfig) -> None:
    """Points each served connector at its class. vLLM's copies of a configuration repeat this."""
    for settings in settings_of(config):
        if connector := connector_of(settings):
            settings["kv_connector"] = connector.name
            settings["kv_connector_module_path"] = connector.module
            if connector.adapt:
                connector.adapt(settings)


def prepare_worker(config: VllmConfig) -> None:
    for settings in settings_of(config):
        connector = connector_of(settings)
        if connector and connector.prepare_worker:
            connector.prepare_worker()


def disaggregated_role(config: VllmConfig) -> str | None:
    """kv_producer for a prefill server, kv_consumer for a decode server, or kv_both."""
    for settings in settings_of(config):
        if settings.get("kv_connector") == mooncake.NAME:
            return settings.get("kv_role")
    return None
