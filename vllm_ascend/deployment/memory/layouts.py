"""Other ways to spread a deployment over cards, and which of them are worth counting."""

import copy
from collections.abc import Iterator
from typing import NamedTuple

from vllm.config import VllmConfig

from vllm_ascend.deployment.memory.account import Account
from vllm_ascend.deployment.refusals import context_parallel
from vllm_ascend.deployment.refusals.parallel import tensor_parallel_sizes
from vllm_ascend.device.runtime import current_chip

MOST_STAGES = 8
MOST_CARDS = 512


class Layout(NamedTuple):
    tp_size: int
    pp_size: int
    dp_size: int
    dcp_size: int

    @classmethod
    def of(cls, config: VllmConfig) -> "Layout":
        parallel = config.parallel_config
        return cls(
            tp_size=parallel.tensor_parallel_size,
            pp_size=parallel.pipeline_parallel_size,
            dp_size=parallel.data_parallel_size,
            dcp_size=parallel.decode_context_parallel_size,
        )

    @property
    def replica_cards(self) -> int:
        return self.tp_size * self.pp_size

    @property
    def cards(self) -> int:
        return self.replica_cards * self.dp_size


def numbers_of_cards(config: VllmConfig) -> Iterator[int]:
    """Its own, then twice as many within a node, and then a node more each time."""
    node = current_chip().cards_in_a_node
    cards = Layout.of(config).cards
    yield cards
    while cards < MOST_CARDS:
        cards = min(2 * cards, node) if cards < node else (cards // node + 1) * node
        yield cards


def layouts_on(cards: int, account: Account) -> list[Layout]:
    """Those that leave a card less to hold, with the fewest stages first."""
    given = Layout.of(account.config)

    def order(layout: Layout) -> tuple[int, ...]:
        if cards > given.cards:  # The roomiest is the likeliest to fit.
            return layout.pp_size, -layout.tp_size, layout.dcp_size
        return layout.pp_size, layout.tp_size < given.tp_size, layout.tp_size, layout.dcp_size

    return [
        layout
        for layout in sorted(_layouts(account.config, cards), key=order)
        if _least_bytes(account, layout) < _least_bytes(account, given)
    ]


def may_fit(account: Account, layout: Layout) -> bool:
    """With a short enough request. It needs no building, which takes seconds."""
    return _least_weights(account, layout) < account.budget


def _layouts(config: VllmConfig, cards: int) -> Iterator[Layout]:
    model = config.model_config
    given = Layout.of(config)
    most_tp_size = max(given.tp_size, current_chip().cards_in_a_node)
    # A mixture of experts gets --enable-expert-parallel with any new layout.
    for tp_size in tensor_parallel_sizes(_with(config, enable_expert_parallel=model.is_moe)):
        if tp_size > most_tp_size:
            return
        dcp_sizes = {given.dcp_size, _most_cache_shards(config, tp_size)}
        for pp_size in range(given.pp_size, max(given.pp_size, MOST_STAGES) + 1):
            dp_size, spare_cards = divmod(cards, tp_size * pp_size)
            if spare_cards or tp_size * pp_size < given.replica_cards:
                continue
            if model.is_moe:  # MC2 needs even shares.
                is_useful = model.get_num_experts() % (tp_size * dp_size) == 0
            else:
                is_useful = dp_size <= given.dp_size
            if is_useful:
                yield from (Layout(tp_size, pp_size, dp_size, size) for size in dcp_sizes)


def _most_cache_shards(config: VllmConfig, tp_size: int) -> int:
    """The largest --decode-context-parallel-size that is served."""
    given_size = config.parallel_config.decode_context_parallel_size
    for size in range(tp_size, given_size, -1):
        sharded = _with(config, tensor_parallel_size=tp_size, decode_context_parallel_size=size)
        if (spec := config.speculative_config) is not None:  # By default the draft follows.
            sharded.speculative_config = copy.copy(spec)
            sharded.speculative_config.draft_decode_context_parallel_size = size
        if tp_size % size == 0 and not any(context_parallel.causes(sharded)):
            return size
    return given_size


def _with(config: VllmConfig, **parallel_settings: int) -> VllmConfig:
    config = copy.copy(config)
    config.parallel_config = copy.copy(config.parallel_config)
    vars(config.parallel_config).update(parallel_settings)
    return config


def _least_weights(account: Account, layout: Layout) -> float:
    """It takes every weight to split evenly."""
    given = Layout.of(account.config)
    experts = account.skeleton.routed_experts
    others = account.models - experts
    return (
        experts * given.cards / layout.cards + others * given.replica_cards / layout.replica_cards
    )


def _least_bytes(account: Account, layout: Layout) -> float:
    model = account.config.model_config
    kv_heads = 1 if model.use_mla else model.get_total_num_kv_heads()

    def cache_shares(each: Layout) -> int:
        return min(each.tp_size, kv_heads) * each.pp_size * each.dcp_size

    cache = account.cache_needed * cache_shares(Layout.of(account.config)) / cache_shares(layout)
    return _least_weights(account, layout) + cache
