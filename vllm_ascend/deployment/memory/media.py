"""What images and video take of a card, besides the tower's weights. Sizes are in bytes."""

from typing import NamedTuple

from vllm.config import VllmConfig
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.multimodal.encoder_budget import MultiModalBudget
from vllm.utils.torch_utils import get_dtype_size

from vllm_ascend.models.towers import tower_of


class Media(NamedTuple):
    kept: int = 0  # The buffers that stay between steps.
    cache: int = 0  # The tower's results, which wait for their prompts' chunks.
    tower: int = 0  # Its peak, on as many patches as one step may bring.


def bytes_of(config: VllmConfig) -> Media:
    model = config.model_config
    tower = tower_of(model)
    if tower is None or not model.supports_multimodal_inputs:
        return Media()
    budget = MultiModalBudget(config, MULTIMODAL_REGISTRY, enable_cache=False)
    token_bytes = tower.features_per_token() * model.get_hidden_size() * get_dtype_size(model.dtype)
    num_tokens = budget.get_encoder_budget() if budget.mm_max_toks_per_item else 0
    tp_size = config.parallel_config.tensor_parallel_size
    return Media(
        kept=config.scheduler_config.max_num_batched_tokens * token_bytes,
        cache=budget.encoder_cache_size * token_bytes,
        tower=tower.peak_bytes(num_tokens, tp_size) if num_tokens else 0,
    )
