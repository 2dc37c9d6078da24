"""Ordinary attention, with keys and values for each head."""

from collections.abc import Iterator
from importlib.util import find_spec

from vllm.config import ModelConfig, ParallelConfig, VllmConfig
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from vllm_ascend.attention.dense import limits
from vllm_ascend.attention.kind import AttentionKind
from vllm_ascend.attention.pooled.indexer import pools_keys


def flash_flag(config: VllmConfig) -> str | None:
    """The flag with which the user asked for flash attention, if any."""
    # A draft inherits the target's backend, so that one comes first.
    if config.attention_config.backend is AttentionBackendEnum.FLASH_ATTN:
        return "--attention-backend"
    spec = config.speculative_config
    if spec is not None and spec.attention_backend is AttentionBackendEnum.FLASH_ATTN:
        return "--speculative-config.attention_backend"
    return None


def backend_refusals(config: VllmConfig) -> Iterator[str]:
    """These hold for any target, since its draft's attention may be dense."""
    if config.model_config.is_hybrid:
        return  # It refuses the flag itself, so installing the package would not help.
    if (flag := flash_flag(config)) and not find_spec("flash_attn_npu_3"):
        yield f"{flag} FLASH_ATTN needs the flash-attn-npu package. Install it."


class DenseKind(AttentionKind):
    features = ("decoder attention", "a sliding window")

    def is_used_by(self, model: ModelConfig) -> bool:
        return not model.use_mla and not pools_keys(model)

    def unsupported_sizes(self, model: ModelConfig) -> Iterator[str]:
        if (head_size := model.get_head_size()) not in (0, *limits.HEAD_SIZES):
            served = ", ".join(map(str, limits.HEAD_SIZES))
            yield f"head size {head_size}, and Ascend's attention takes only {served}"

    def refusals(self, config: VllmConfig) -> Iterator[str]:
        return backend_refusals(config)

    def profiled_workspace_bytes(self, model: ModelConfig, parallel: ParallelConfig) -> int:
        num_heads = model.get_num_attention_heads(parallel)
        return limits.largest_workspace_bytes(num_heads, model.get_head_size())

    def graph_workspace_bytes(self, model: ModelConfig, config: VllmConfig) -> list[int]:
        return [self.profiled_workspace_bytes(model, config.parallel_config)]
