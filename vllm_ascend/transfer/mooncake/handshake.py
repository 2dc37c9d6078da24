"""What two servers compare before any block moves."""

import hashlib
from collections.abc import Iterator, Sequence

import msgspec
import numpy as np
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.mooncake.mooncake_connector import (
    MooncakeXferMetadata,
    TransferRegion,
)
from vllm.v1.core.kv_cache_utils import is_mamba_group
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheGroup, MambaSpec

from vllm_ascend.transfer import identity

HEADS = "number of KV heads on a rank"
DRAFT_HEADS = "number of the draft's KV heads on a rank"
STATE_SHARDS = "number of ranks that share a recurrent state"
BLOCK_SIZE = "block size"
LAYOUT = "layout of the KV cache"
SAME_HEADS = "Give both one --tensor-parallel-size, or each at least as many ranks as KV heads."
ADVICE = {
    HEADS: SAME_HEADS,
    DRAFT_HEADS: SAME_HEADS,
    STATE_SHARDS: "Give both one --tensor-parallel-size.",
    identity.DRAFT_TOKENS: "Give both one num_speculative_tokens.",
    BLOCK_SIZE: "Give both the larger as --block-size.",
    LAYOUT: "Give both the same release of the plugin, and the same flags for the cache.",
}
SAME_MODEL = "Give both the same checkpoint, draft, --dtype and --kv-cache-dtype."
DIFFER = "The servers do not match:"
OTHER_PROMPT = (
    f"{DIFFER} they made different tokens of this prompt, or used different adapters. Give "
    "both the same tokenizer, chat template, adapters and settings for media."
)


class Pull(MooncakeXferMetadata):
    """vLLM's message, with what the prefill server checks it by."""

    prompt_digests: dict[str, bytes] = msgspec.field(default_factory=dict)  # By request.
    # Like vLLM's own layout, these are left out once the prefill server has accepted them.
    description: dict[str, str] = msgspec.field(default_factory=dict)
    regions: list[TransferRegion] = msgspec.field(default_factory=list)


def prompt_digest(token_ids: Sequence[int]) -> bytes:
    return hashlib.sha256(np.asarray(token_ids, dtype=np.int32).tobytes()).digest()[:16]


def describe(config: VllmConfig, cache: KVCacheConfig) -> dict[str, str]:
    """The same on every rank and stage. Causes come before what follows from them."""
    parallel = config.parallel_config
    facts = identity.describe(config)
    if cache.has_mamba_layers:
        facts[STATE_SHARDS] = str(parallel.tensor_parallel_size)
    # vLLM would split a block among ranks as if it held one head after another. Ours go by token.
    facts[HEADS] = str(config.model_config.get_num_kv_heads(parallel))
    spec = config.speculative_config
    if spec is not None and facts["draft"] != "none":
        facts[DRAFT_HEADS] = str(spec.draft_model_config.get_num_kv_heads(parallel))
    groups = cache.global_kv_cache_groups
    # Not the configuration's, which the engine's core rewrites for a worker in its own process.
    facts[BLOCK_SIZE] = str(max(group.block_size for group in groups if not is_mamba_group(group)))
    layout = [sorted(_layout_of(group)) for group in groups]
    facts[LAYOUT] = hashlib.sha256(repr((cache.kv_cache_layout, layout)).encode()).hexdigest()[:8]
    return facts


def _layout_of(group: KVCacheGroup) -> Iterator[tuple[object, ...]]:
    for name, spec in group.kv_cache_specs.items():
        if isinstance(spec, MambaSpec):
            # A state's first dimension may grow with the number of draft tokens: see regions.py.
            yield name, [shape[1:] for shape in spec.shapes], spec.dtypes
        else:
            yield name, spec.block_size, spec.page_size_bytes, group.sliding_window_reach


def mismatch(prefill: dict[str, str], decode: dict[str, str]) -> str | None:
    """A sentence on the first difference."""
    for fact in prefill | decode:
        if prefill.get(fact) != decode.get(fact):
            return (
                f"{DIFFER} the {fact} is {prefill.get(fact, 'unset')} on the prefill server and "
                f"{decode.get(fact, 'unset')} on the decode server. {ADVICE.get(fact, SAME_MODEL)}"
            )
    return None
