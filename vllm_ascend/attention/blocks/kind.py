"""Attention of each row to its own block, and to the earlier blocks with the best index keys."""

from collections.abc import Iterator

from vllm.config import ModelConfig, VllmConfig

from vllm_ascend.attention.dense.kind import flash_flag
from vllm_ascend.attention.kind import AttentionKind, refuse_flags
from vllm_ascend.attention.latent.limits import INDEX_SIZE, INDEXER_WORKSPACE_BYTES, MAX_SELECTED
from vllm_ascend.device.chips import BLOCK_SIZE

# The indexer ranks single keys, and all those of the better blocks may precede a block's best.
MAX_BLOCKS = MAX_SELECTED // BLOCK_SIZE


class BlockSparseKind(AttentionKind):
    """`DenseKind` stands beside it, and answers for the operator that attends."""

    features = ("an indexer of blocks",)

    def is_used_by(self, model: ModelConfig) -> bool:
        text = model.hf_text_config
        return hasattr(text, "index_topk_blocks") and "indexed_attention" in text.layer_types

    def unsupported_sizes(self, model: ModelConfig) -> Iterator[str]:
        text = model.hf_text_config
        served = {
            "index_block_size": BLOCK_SIZE,
            "index_head_dim": INDEX_SIZE,
            "index_local_blocks": 1,
            "index_n_heads": text.num_key_value_heads,
        }
        for name, value in served.items():
            if getattr(text, name) != value:
                yield f"{name} {getattr(text, name)}, and Ascend serves it only with {value}"
        if not 1 <= text.index_topk_blocks <= MAX_BLOCKS:
            yield f"index_topk_blocks {text.index_topk_blocks}, and Ascend keeps 1 to {MAX_BLOCKS}"

    def refusals(self, config: VllmConfig) -> Iterator[str]:
        model = config.model_config
        if model.get_num_kv_heads(config.parallel_config) > 1:
            num_kv_heads = model.get_total_num_kv_heads()
            yield (
                f"Each of the {num_kv_heads} key-value heads of {model.model} picks its own "
                "blocks, and Ascend's attention takes one choice on a rank. "
                f"Use a --tensor-parallel-size of at least {num_kv_heads}."
            )
        flags = {
            "--model-impl transformers": model.using_transformers_backend(),
            f"{flash_flag(config)} FLASH_ATTN": flash_flag(config),
        }
        yield from refuse_flags("MiniMax-M3", flags)

    def graph_workspace_bytes(self, model: ModelConfig, config: VllmConfig) -> list[int]:
        return [INDEXER_WORKSPACE_BYTES]
