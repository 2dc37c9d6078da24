"""Keeps processed pictures in the front end, as vLLM does when it has several of them.

Cause: by default the engine keeps them, and the front end notes each as sent once it is processed.
If its request is then refused or abandoned, the next request with that picture fails. No flag
selects the other cache. Remove when an item counts as sent only once it has been.
"""

from typing import Literal

from vllm.config import VllmConfig
from vllm.multimodal.cache import factories

get_cache_type = factories._get_cache_type


def _get_unmirrored_cache_type(
    vllm_config: VllmConfig,
) -> Literal["processor_only", "lru", "shm"] | None:
    cache_type = get_cache_type(vllm_config)
    return "processor_only" if cache_type == "lru" else cache_type


def apply() -> None:
    factories._get_cache_type = _get_unmirrored_cache_type
