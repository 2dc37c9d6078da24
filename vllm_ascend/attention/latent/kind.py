"""Latent attention (MLA), over every key or over those that an indexer picks."""

from collections.abc import Iterator

from vllm.config import CUDAGraphMode, ModelConfig, ParallelConfig, VllmConfig

from vllm_ascend.attention.cache_dtype import INT8
from vllm_ascend.attention.dense.kind import backend_refusals
from vllm_ascend.attention.kind import AttentionKind
from vllm_ascend.attention.latent import limits, shards
from vllm_ascend.attention.pooled.indexer import pools_keys
from vllm_ascend.checkpoints.indexers import sharing_layers
from vllm_ascend.device.chips import MAX_REQUESTS


def has_indexer(model: ModelConfig) -> bool:
    return hasattr(model.hf_text_config, "index_topk")


def compresses_keys(model: ModelConfig) -> bool:
    return model.hf_text_config.model_type == "deepseek_v4"


class LatentOperatorsKind(AttentionKind):
    """The base of every kind that caches one latent for all heads."""

    layer_module = "vllm_ascend.attention.latent.layer"

    def refusals(self, config: VllmConfig) -> Iterator[str]:
        model, backend = config.model_config, config.attention_config.backend
        if backend is not None and backend.name == "FLASH_ATTN":
            yield "--attention-backend FLASH_ATTN has no latent attention (MLA). Remove it."
        else:
            yield from backend_refusals(config)
        if getattr(model.hf_text_config, "rope_interleave", True) is False:
            yield f"The model {model.model} turns rope_interleave off, which vLLM would ignore."

    def profiled_workspace_bytes(self, model: ModelConfig, parallel: ParallelConfig) -> int:
        return limits.WORKSPACE_BYTES


class LatentKind(LatentOperatorsKind):
    features = ("latent attention",)
    # A graph cannot cut a verification into pieces, as an eager step does.
    max_draft_tokens = limits.MAX_ROWS - 1
    shards_keys = True

    def is_used_by(self, model: ModelConfig) -> bool:
        return model.use_mla and not has_indexer(model) and not compresses_keys(model)

    def refusals(self, config: VllmConfig) -> Iterator[str]:
        yield from super().refusals(config)
        if not config.model_config.enforce_eager:
            yield from self._graph_refusals(config)
        scheduler = config.scheduler_config
        pieces = scheduler.max_num_batched_tokens // limits.MAX_ROWS
        if scheduler.max_num_seqs + pieces > MAX_REQUESTS:
            yield (
                f"Latent attention (MLA) counts each {limits.MAX_ROWS} rows as a request, and "
                f"takes {MAX_REQUESTS} in a call. Lower --max-num-batched-tokens or "
                "--max-num-seqs."
            )

    def _graph_refusals(self, config: VllmConfig) -> Iterator[str]:
        mode, rows = config.compilation_config.cudagraph_mode, limits.MAX_ROWS
        rule = f"In a graph, Ascend's latent attention (MLA) takes {rows} rows of a request"
        if mode == CUDAGraphMode.FULL:
            yield f"{rule}, and cudagraph_mode FULL holds prefills. Use FULL_AND_PIECEWISE."
        attends_eagerly = mode in (CUDAGraphMode.NONE, CUDAGraphMode.PIECEWISE)
        if not attends_eagerly and config.uniform_decode_query_len > rows:
            yield (
                f"{rule}. Set num_speculative_tokens to at most {self.max_draft_tokens}, "
                "or pass --enforce-eager."
            )

    def graph_workspace_bytes(self, model: ModelConfig, config: VllmConfig) -> list[int]:
        return [limits.FUSED_GRAPH_WORKSPACE_BYTES + shards.graph_bytes(model, config)]


class SparseKind(LatentOperatorsKind):
    features = ("latent attention", "an indexer")
    has_int8_cache = True

    def is_used_by(self, model: ModelConfig) -> bool:
        scores_tokens = not compresses_keys(model) and not pools_keys(model)
        return model.use_mla and has_indexer(model) and scores_tokens

    def refusals(self, config: VllmConfig) -> Iterator[str]:
        yield from super().refusals(config)
        try:
            sharing_layers(config.model_config)
        except ValueError as error:
            yield str(error)

    def graph_workspace_bytes(self, model: ModelConfig, config: VllmConfig) -> list[int]:
        return limits.selection_workspaces(is_int8=config.cache_config.cache_dtype == INT8)
