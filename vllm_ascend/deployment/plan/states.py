"""A hybrid's requests each hold their states whatever their length, so these limit admission."""

from collections.abc import Sequence

from vllm.config import VllmConfig
from vllm.v1.core.kv_cache_utils import is_mamba_group
from vllm.v1.kv_cache_interface import KVCacheGroup


def state_blocks(groups: Sequence[KVCacheGroup], draft_tokens: int) -> int:
    return sum(map(is_mamba_group, groups)) * (1 + draft_tokens)


def requests_in(blocks: int, groups: Sequence[KVCacheGroup], draft_tokens: int) -> int:
    """No more can run at once, however short they are. One block is vLLM's null block."""
    others = sum(not is_mamba_group(group) for group in groups)
    return max((blocks - 1) // (state_blocks(groups, draft_tokens) + others), 1)


def limit_sequences(config: VllmConfig, requests: int) -> None:
    """Before a runner is built, so that its buffers and its profile are for no more."""
    admit(config, requests)
    config.scheduler_config.max_num_seqs = min(config.scheduler_config.max_num_seqs, requests)


def admit(config: VllmConfig, requests: int) -> None:
    """Drops the decode graphs of larger batches."""
    scheduler, options = config.scheduler_config, config.compilation_config
    if requests >= (scheduler.max_num_active_seqs or scheduler.max_num_seqs):
        return
    scheduler.max_num_active_seqs = requests
    if sizes := options.decode_cudagraph_capture_request_sizes:
        options.decode_cudagraph_capture_request_sizes = sorted({min(n, requests) for n in sizes})
        # vLLM derives these two, and refuses to copy a configuration in which they are stale.
        options.cudagraph_capture_sizes = options.max_cudagraph_capture_size = None
        config._set_cudagraph_sizes()
