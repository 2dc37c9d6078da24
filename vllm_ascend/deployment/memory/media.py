"""What images and video take of a card, besides the tower's weights. Sizes are in bytes."""

from typing import NamedTuple

from vllm.config import VllmConfig
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.multimodal.encoder_budget import MultiModalBudget
from vllm.utils.math_utils import round_up

from vllm_ascend.attention.dense.limits import WORKSPACE_BYTES
from vllm_ascend.ops.vision import HEAD_MULTIPLE, heads_per_call


class Media(NamedTuple):
    kept: int = 0  # Between steps.
    cache: int = 0  # The tower's results, which wait for their prompts' chunks.
    tower: int = 0  # Its peak, on as many patches as one step may bring.


def count(config: VllmConfig) -> Media:
    model, scheduler = config.model_config, config.scheduler_config
    if not model.supports_multimodal_inputs:
        return Media()
    budget = MultiModalBudget(config, MULTIMODAL_REGISTRY, enable_cache=False)
    # A token has an embedding, and under deepstack a feature for each of the first layers.
    levels = len(getattr(model.hf_config.vision_config, "deepstack_visual_indexes", ()))
    token = (1 + levels) * model.get_hidden_size() * model.dtype.itemsize
    tokens = budget.get_encoder_budget() if budget.mm_max_toks_per_item else 0
    return Media(
        kept=scheduler.max_num_batched_tokens * token,
        cache=budget.encoder_cache_size * token,
        tower=tokens and _tower_peak(config, tokens, levels),
    )


def _tower_peak(config: VllmConfig, tokens: int, levels: int) -> int:
    model, tower = config.model_config, config.model_config.hf_config.vision_config
    whole = model.multimodal_config.mm_encoder_tp_mode == "data"
    ranks = 1 if whole else config.parallel_config.tensor_parallel_size
    patches, width = tokens * tower.spatial_merge_size**2, tower.hidden_size
    heads, size = tower.num_heads // ranks, width // tower.num_heads
    # Values for each patch. Attention holds QKV, Q and K before and after their rotation, and its
    # output; each call also holds its own four, padded.
    padded = 4 * min(heads, heads_per_call(patches)) * round_up(size, HEAD_MULTIPLE)
    widest = max(8 * heads * size + padded, width + 2 * tower.intermediate_size // ranks)
    block = 3 * width + size + widest  # Its input, the norm of that, and the positions.
    pixels = tower.in_channels * tower.temporal_patch_size * tower.patch_size**2
    features = tokens * levels * tower.out_hidden_size
    activations = patches * pixels + (patches * block + features) * model.dtype.itemsize
    return activations + WORKSPACE_BYTES
