"""Which kind of attention a model has, by its configuration."""

from vllm.config import ModelConfig

from vllm_ascend.attention.latent import limits
from vllm_ascend.checkpoints import indexers


def is_compressed(model: ModelConfig) -> bool:
    return model.hf_text_config.model_type == "deepseek_v4"


def is_sparse(model: ModelConfig) -> bool:
    return model.use_mla and hasattr(model.hf_text_config, "index_topk")


def most_draft_tokens(model: ModelConfig) -> int | None:
    """A graph cannot cut a verification into pieces, as an eager step does."""
    return limits.MAX_ROWS - 1 if model.use_mla and not is_sparse(model) else None


def shares_choices(model: ModelConfig) -> bool:
    """Whether some layer repeats the keys that an earlier one chose."""
    return bool(indexers.sharing_layers(model))
