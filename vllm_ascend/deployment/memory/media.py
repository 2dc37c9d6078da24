"""What images and video take of a card, besides the tower's weights. Sizes are in bytes."""

from typing import NamedTuple

from vllm.config import VllmConfig
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.multimodal.encoder_budget import MultiModalBudget
from vllm.utils.math_utils import round_up
from vllm.utils.torch_utils import get_dtype_size

from vllm_ascend.attention.dense.limits import WORKSPACE_BYTES
from vllm_ascend.ops.vision import HEAD_MULTIPLE, heads_per_call


class Media(NamedTuple):
    kept: int = 0  # The buffers that stay between steps.
    cache: int = 0  # The tower's results, which wait for their prompts' chunks.
    tower: int = 0  # Its peak, on as many patches as one step may bring.


def count(config: VllmConfig) -> Media:
    model = config.model_config
    if not model.supports_multimodal_inputs:
        return Media()
    budget = MultiModalBudget(config, MULTIMODAL_REGISTRY, enable_cache=False)
    # A token has an embedding, and under deepstack a feature for each of the first layers.
    num_levels = len(getattr(model.hf_config.vision_config, "deepstack_visual_indexes", ()))
    token_bytes = (1 + num_levels) * model.get_hidden_size() * get_dtype_size(model.dtype)
    num_tokens = budget.get_encoder_budget() if budget.mm_max_toks_per_item else 0
    return Media(
        kept=config.scheduler_config.max_num_batched_tokens * token_bytes,
        cache=budget.encoder_cache_size * token_bytes,
        tower=_tower_peak(config, num_tokens, num_levels) if num_tokens else 0,
    )


def _tower_peak(config: VllmConfig, num_tokens: int, num_levels: int) -> int:
    model = config.model_config
    vision = model.hf_config.vision_config
    assert model.multimodal_config is not None
    is_replicated = model.multimodal_config.mm_encoder_tp_mode == "data"
    tp_size = 1 if is_replicated else config.parallel_config.tensor_parallel_size
    num_patches = num_tokens * vision.spatial_merge_size**2
    num_heads = vision.num_heads // tp_size
    head_size = vision.hidden_size // vision.num_heads

    # These count the values for each patch. Attention holds QKV, Q and K before and after their
    # rotation, and its output. Each call also holds its own four, padded.
    padded = 4 * min(num_heads, heads_per_call(num_patches)) * round_up(head_size, HEAD_MULTIPLE)
    attention = 8 * num_heads * head_size + padded
    mlp = vision.hidden_size + 2 * vision.intermediate_size // tp_size
    # A block also holds its input, the norm of that, and the positions.
    block = 3 * vision.hidden_size + head_size + max(attention, mlp)

    pixels = num_patches * vision.in_channels * vision.temporal_patch_size * vision.patch_size**2
    features = num_tokens * num_levels * vision.out_hidden_size
    activations = (num_patches * block + features) * get_dtype_size(model.dtype)
    return pixels + activations + WORKSPACE_BYTES
