"""One card's memory: what the models take, and the KV cache that vLLM would plan in the rest."""

import bisect
import copy
import math
from dataclasses import dataclass, replace
from functools import cached_property

from vllm.config import VllmConfig
from vllm.v1.core.kv_cache_planning import get_global_kv_cache_groups, plan_kv_cache
from vllm.v1.core.kv_cache_utils import get_kv_cache_capacity
from vllm.v1.kv_cache_interface import KVCacheGroup

from vllm_ascend.attention.cache import allocated_bytes, max_num_blocks
from vllm_ascend.attention.kinds import cache_kind_of
from vllm_ascend.deployment.memory import estimates
from vllm_ascend.deployment.memory.skeleton import Skeleton, build
from vllm_ascend.deployment.plan import states
from vllm_ascend.deployment.plan.config import plan_of
from vllm_ascend.deployment.plan.stages import stages_of
from vllm_ascend.device.chips import BLOCK_SIZE
from vllm_ascend.device.runtime import current_chip


@dataclass(frozen=True)
class Cache:
    size: int
    tokens: int
    requests: float  # How many it holds of `max_model_len` tokens each.
    max_model_len: int


@dataclass(frozen=True)
class Account:
    """Sizes are in bytes. Only `activations` and `graphs` are estimates."""

    config: VllmConfig
    skeleton: Skeleton
    card: int
    activations: int
    graphs: int
    groups: list[KVCacheGroup]  # These are the groups of all pipeline stages.

    @property
    def fixed_cache(self) -> tuple[str, int] | None:
        """The flag that sizes the cache in place of the profile, and the size that it gives."""
        cache = self.config.cache_config
        if (blocks := cache.num_gpu_blocks_override) is not None:
            return f"--num-gpu-blocks-override {blocks}", blocks * self.block_bytes
        if size := cache.kv_cache_memory_bytes:
            return f"--kv-cache-memory-bytes {size}", size
        return None

    def _fixed_or(self, size: int) -> int:
        return self.fixed_cache[1] if self.fixed_cache else size

    def addressable(self, size: int) -> int:
        """As much of a cache of this size as attention can address."""
        blocks = max_num_blocks(self.config, self.groups)
        return size if blocks is None else min(size, blocks * self.block_bytes)

    def _cache_bytes(self, room: int) -> int:
        """What the cache takes when this much is left for it."""
        return self.addressable(self._fixed_or(room))

    @property
    def budget(self) -> int:
        share = self.config.cache_config.resolved_gpu_memory_utilization
        return self.card if self.fixed_cache else math.ceil(self.card * share)

    @property
    def models(self) -> int:
        return self.skeleton.weights + self.skeleton.draft

    @property
    def room(self) -> int:
        return self.budget - self.models - self.activations - self.graphs

    @property
    def blocks(self) -> int:
        """Every stage gets as many as the one with room for the fewest."""
        return self._cache_bytes(self.room) // self.block_bytes

    @property
    def least_len(self) -> int:
        """vLLM starts only if the cache holds one request of this length."""
        model = self.config.model_config
        if model.original_max_model_len == -1:  # Under --max-model-len auto, vLLM shortens it.
            return min(model.max_model_len, BLOCK_SIZE)
        return model.max_model_len

    @property
    def cache_needed(self) -> int:
        return self._fixed_or(self.request_bytes(self.least_len))

    @property
    def fits(self) -> bool:
        return self.cache_needed <= self.room

    def request_bytes(self, length: int) -> int:
        """The smallest cache that holds one request, with the block that vLLM keeps for padding."""
        config = self._with_len(length)
        blocks = sum(group.max_allocated_blocks_per_request(config) for group in self.groups)
        return (blocks + 1) * self.block_bytes

    def longest_request(self, cache_bytes: int) -> int:
        lengths = range(1, self.config.model_config.max_model_len + 1)
        return bisect.bisect_right(lengths, cache_bytes, key=self.request_bytes)

    @property
    def state_bytes(self) -> int:
        """What each request of a hybrid holds, whatever its length."""
        drafts = self.config.num_spec_tokens_for_verification
        return states.state_blocks(self.groups, drafts) * self.block_bytes

    @property
    def most_sequences(self) -> int:
        """No profile could leave the cache room for more, so nothing need be sized for them.

        It leaves the estimates out. A scheduler in another process is not told this number, and
        stays within it only because the cache's blocks run out first.
        """
        return self._requests_in(self.budget - self.skeleton.weights)

    def admitted(self, draft_tokens: int | None = None) -> int:
        return self._requests_in(self.room, draft_tokens)

    def _requests_in(self, room: int, draft_tokens: int | None = None) -> int:
        max_num_seqs = self.config.scheduler_config.max_num_seqs
        if not cache_kind_of(self.config.model_config).holds_states:
            return max_num_seqs
        blocks = self._cache_bytes(room) // self.block_bytes
        draft_tokens = draft_tokens or self.config.num_spec_tokens_for_verification
        return min(states.requests_in(blocks, self.groups, draft_tokens), max_num_seqs)

    def cache(self) -> Cache:
        """Call it only for a deployment that fits."""
        config = self._with_len(self.config.model_config.max_model_len)
        available = self._cache_bytes(self.room)
        layers = [self.skeleton.cache_layers]
        config.parallel_config = copy.copy(config.parallel_config)
        config.parallel_config.pipeline_parallel_size = 1  # It plans this stage alone.
        scheduler_cache, (worker_cache,) = plan_kv_cache(config, layers, [available], self.groups)
        tokens, requests = get_kv_cache_capacity(config, scheduler_cache)
        return Cache(
            size=allocated_bytes(config, worker_cache.kv_cache_groups, worker_cache.num_blocks),
            tokens=tokens,
            requests=requests,
            max_model_len=config.model_config.max_model_len,
        )

    def _with_len(self, length: int) -> VllmConfig:
        config = copy.copy(self.skeleton.config)
        config.model_config = copy.copy(config.model_config)
        config.model_config.max_model_len = length
        return config

    @cached_property
    def block_bytes(self) -> int:
        groups = [group.for_layers(self.skeleton.cache_layers) for group in self.groups]
        return allocated_bytes(self.skeleton.config, groups, num_blocks=1)


def count_memory(config: VllmConfig, card: int, tensor_parallel_size: int | None = None) -> Account:
    """The memory of a card of `card` bytes, in the pipeline stage that has the least to spare."""
    return tightest(count_stages(config, card, tensor_parallel_size))


def tightest(stages: list[Account]) -> Account:
    return min(stages, key=lambda stage: (stage.fits, stage.blocks))


def count_stages(
    config: VllmConfig, card: int, tensor_parallel_size: int | None = None
) -> list[Account]:
    stages = _count_each_stage(config, card, tensor_parallel_size)
    most_sequences = min(stage.most_sequences for stage in stages)
    if most_sequences >= config.scheduler_config.max_num_seqs:
        return stages
    # The worker will lower --max-num-seqs, which shrinks the buffers that were just counted.
    limited = copy.deepcopy(config)
    states.limit_sequences(limited, most_sequences)
    return [
        replace(stage, config=config)
        for stage in _count_each_stage(limited, card, tensor_parallel_size)
    ]


def _count_each_stage(
    config: VllmConfig, card: int, tensor_parallel_size: int | None
) -> list[Account]:
    skeletons = [build(config, stage, tensor_parallel_size) for stage in stages_of(config)]
    layers_by_stage = [skeleton.cache_layers for skeleton in skeletons]
    groups = get_global_kv_cache_groups(skeletons[-1].config, layers_by_stage)
    accounts = []
    for skeleton in skeletons:
        activations = estimates.activations(config, skeleton)
        if skeleton.stage.is_last:
            activations += estimates.unprofiled(config)
        plan = plan_of(config, current_chip(), skeleton.stage)
        account = Account(
            config=config,
            skeleton=skeleton,
            card=card,
            activations=activations,
            graphs=estimates.graphs(plan, skeleton),
            groups=groups,
        )
        accounts.append(account)
    return accounts
