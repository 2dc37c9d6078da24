"""What --decode-context-parallel-size cannot be combined with."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, cast

from vllm import envs
from vllm.config import ModelConfig, VllmConfig
from vllm.utils.math_utils import next_power_of_2

from vllm_ascend.attention.kinds import kinds_of
from vllm_ascend.attention.latent.limits import MAX_HEADS
from vllm_ascend.device.chips import BLOCK_SIZE

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.spec_decode.speculator_config import DraftModelSpeculatorConfig


def causes(config: VllmConfig) -> Iterator[str]:
    size = config.parallel_config.decode_context_parallel_size
    if size == 1:
        return
    flag = f"--decode-context-parallel-size {size}"
    model = config.model_config
    if not _shards_keys(model):
        yield (
            f"{flag} is not supported on Ascend for the model {model.model}: it needs latent "
            "attention (MLA) without an indexer. Remove it, and add data parallelism to cache "
            "more tokens."
        )
        return
    yield from _size_causes(config, flag)
    yield from _draft_causes(config, flag)
    transfer = config.kv_transfer_config
    if transfer is not None and transfer.kv_connector is not None:
        yield (
            f"{flag} is not supported on Ascend with --kv-offloading-size or with "
            "--kv-transfer-config. Remove one of them."
        )
    if envs.VLLM_DCP_Q_REPLICATE:
        yield "VLLM_DCP_Q_REPLICATE is not supported on Ascend: queries are gathered. Unset it."


def _shards_keys(model: ModelConfig) -> bool:
    return any(kind.shards_keys for kind in kinds_of(model))


def _size_causes(config: VllmConfig, flag: str) -> Iterator[str]:
    parallel = config.parallel_config
    size = parallel.decode_context_parallel_size
    heads = next_power_of_2(config.model_config.get_num_attention_heads(parallel))
    if size != next_power_of_2(size):
        yield f"{flag} is not supported on Ascend. Use a power of two."
    elif size * heads > MAX_HEADS:
        yield (
            f"{flag} gathers {size * heads} heads, and Ascend's latent attention takes "
            f"{MAX_HEADS}. Use at most {max(MAX_HEADS // heads, 1)}."
        )
    interleave = parallel.cp_kv_cache_interleave_size
    if interleave < 1 or BLOCK_SIZE % interleave:
        yield (
            f"--cp-kv-cache-interleave-size {interleave} is not supported on Ascend. Use a power "
            f"of two up to {BLOCK_SIZE}, or remove it."
        )


def _draft_causes(config: VllmConfig, flag: str) -> Iterator[str]:
    """A draft shares the target's block table, so its cache must be sharded alike."""
    spec = config.speculative_config
    if spec is None or not spec.uses_target_hidden_states:
        return
    draft = spec.draft_model_config
    size = config.parallel_config.decode_context_parallel_size
    # vLLM would keep a block draft's cache whole if any of its layers has a window.
    speculator = cast("DraftModelSpeculatorConfig", spec.speculator_config)
    vllm_shards_it = speculator.default_draft_decode_context_parallel_size(spec) == size
    if not (_shards_keys(draft) and vllm_shards_it) or draft.get_sliding_window() is not None:
        yield (
            f"{flag} is not supported on Ascend with the draft {draft.model}. Use mtp, ngram, or a "
            "draft with latent attention (MLA) and no sliding window."
        )
    elif spec.draft_decode_context_parallel_size != size:
        yield (
            f"{flag} is not supported on Ascend with a draft_decode_context_parallel_size of "
            f"{spec.draft_decode_context_parallel_size}. Remove that key."
        )
