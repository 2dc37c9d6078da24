"""A hybrid's requests each hold their states whatever their length, so these limit admission."""

from collections.abc import Sequence

from vllm.config import VllmConfig
from vllm.v1.core.kv_cache_utils import is_mamba_group
from vllm.v1.kv_cache_interface import KVCacheGroup

from vllm_ascend.deployment.plan.config import deployment_of, resolve_sizes_again
from vllm_ascend.device.runtime import current_chip


def state_blocks(groups: Sequence[KVCacheGroup], draft_tokens: int) -> int:
    """The blocks that one request's states take: a state for its token, and one for each draft."""
    state_groups = [group for group in groups if is_mamba_group(group)]
    return len(state_groups) * (1 + draft_tokens)


def requests_in(blocks: int, groups: Sequence[KVCacheGroup], draft_tokens: int) -> int:
    """No more can run at once, however short they are. One block is vLLM's null block."""
    attention_groups = [group for group in groups if not is_mamba_group(group)]
    blocks_per_request = state_blocks(groups, draft_tokens) + len(attention_groups)
    return max((blocks - 1) // blocks_per_request, 1)


def limit_sequences(config: VllmConfig, requests: int) -> None:
    """Call it before a runner is built, so that its buffers and its profile are for no more."""
    admit(config, requests)
    config.scheduler_config.max_num_seqs = min(config.scheduler_config.max_num_seqs, requests)


def admit(config: VllmConfig, requests: int) -> None:
    """Admits no more than this many requests, and drops the graphs that only more would need."""
    scheduler = config.scheduler_config
    if requests >= (scheduler.max_num_active_seqs or scheduler.max_num_seqs):
        return
    compilation = config.compilation_config
    prompt_sizes_are_ours = compilation.prefill_cudagraph_capture_token_sizes == _wanted(config)
    scheduler.max_num_active_seqs = requests
    if sizes := compilation.decode_cudagraph_capture_request_sizes:
        capped_sizes = {min(size, requests) for size in sizes}
        compilation.decode_cudagraph_capture_request_sizes = sorted(capped_sizes)
        if prompt_sizes_are_ours:
            compilation.prefill_cudagraph_capture_token_sizes = _wanted(config)
        resolve_sizes_again(config)


def _wanted(config: VllmConfig) -> list[int]:
    return sorted(deployment_of(config, current_chip()).wanted_prompt_sizes)
