"""Keeps the full-attention layers of a draft in the speculators format bidirectional.

Cause: `sliding_window_non_causal` concerns windowed layers only, and speculators saves it as
false by default. vLLM applies it to every DFlash layer, which makes them all causal and silently
costs acceptance, and drops it for DSpark. Remove when vLLM reads it as speculators does.
"""

import functools
from collections.abc import Callable
from typing import Any

from vllm.transformers_utils.configs.speculators.algos import SUPPORTED_SPECULATORS_TYPES

CONVERTERS = {name: SUPPORTED_SPECULATORS_TYPES[name] for name in ("dflash", "dflash2", "dspark")}


def _convert(
    convert: Callable[..., None], config_dict: dict[str, Any], pre_trained_config: dict[str, Any]
) -> None:
    convert(config_dict=config_dict, pre_trained_config=pre_trained_config)
    options = pre_trained_config.setdefault("dflash_config", {})
    if config_dict.get("sliding_window_non_causal"):
        options["causal"] = False
    elif "sliding_window_non_causal" in config_dict:
        options.pop("causal", None)  # Unset, vLLM makes just the windowed layers causal.


def apply() -> None:
    for name, convert in CONVERTERS.items():
        SUPPORTED_SPECULATORS_TYPES[name] = functools.partial(_convert, convert)
