"""What config.json says of an indexer that scores groups of tokens."""

from typing import NamedTuple

from vllm.config import ModelConfig


class Indexer(NamedTuple):
    num_heads: int
    head_dim: int
    group_size: int
    budget: int  # The most tokens of whole groups that a row attends to.


# The keys that give those, in Qwen's words and in GLM's.
KEYS = (
    ("indexer_n_heads", "indexer_head_dim", "indexer_compress_ratio", "indexer_budget"),
    ("index_n_heads", "index_head_dim", "index_kpool", "index_topk"),
)


def indexer_of(model: ModelConfig) -> Indexer | None:
    for keys in KEYS:
        sizes = [getattr(model.hf_text_config, key, 0) for key in keys]
        if all(sizes):
            return Indexer(*sizes)
    return None


def pools_keys(model: ModelConfig) -> bool:
    return indexer_of(model) is not None
