"""What --kv-transfer-config asks for that is not served. transfer/connectors.py has the table."""

from collections.abc import Iterator

from vllm.config import VllmConfig

from vllm_ascend.transfer import multi
from vllm_ascend.transfer.connectors import (
    CONNECTORS,
    REPLACEMENTS,
    Settings,
    connector_of,
    settings_of,
)


def causes(config: VllmConfig) -> Iterator[str]:
    for settings in settings_of(config):
        if connector := connector_of(settings):
            yield from connector.refusals(settings, config)
        else:
            yield _unserved(settings)
    yield from multi.causes(config)


def notes(config: VllmConfig) -> Iterator[str]:
    for settings in settings_of(config):
        if connector := connector_of(settings):
            yield from connector.notes(settings, config)


def _unserved(settings: Settings) -> str:
    name = str(settings.get("kv_connector"))
    served = " or ".join(connector.name for connector in CONNECTORS)
    if module := settings.get("kv_connector_module_path"):
        return (
            f"The connector {name} of {module} is not supported on Ascend. Remove "
            f"kv_connector_module_path, and use {REPLACEMENTS.get(name, served)}."
        )
    return f"The connector {name} is not supported on Ascend. Use {REPLACEMENTS.get(name, served)}."
