"""MoonViT, the vision tower of Kimi-K2.5 and K3, as planning and refusing see it."""

import math
from collections.abc import Iterator

from transformers import PreTrainedConfig
from typing_extensions import override
from vllm.config import ModelConfig
from vllm.utils.torch_utils import get_dtype_size

from vllm_ascend.attention.dense.limits import WORKSPACE_BYTES
from vllm_ascend.checkpoints import description
from vllm_ascend.models.towers import Tower
from vllm_ascend.ops.vision import padded_values
from vllm_ascend.quantization.rotation import rotation_file

# K3's projector ends in a norm, so ModelSlim cannot fold a rotation into it and adds this matrix.
ROTATION = "mm_projector.rot_proj.weight"
SIZES = ("hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers")


def vision_config_of(model: ModelConfig) -> PreTrainedConfig:
    """transformers' class for K2.5 ignores Moonshot's keys, and assumes the published sizes."""
    vision = model.hf_config.vision_config
    vision.update({key: getattr(vision, f"vt_{key}", getattr(vision, key)) for key in SIZES})
    return vision


class MoonVitTower(Tower):
    def __init__(self, model: ModelConfig) -> None:
        super().__init__(model)
        self._vision = vision_config_of(model)

    @override
    def causes(self) -> Iterator[str]:
        ends_in_norm = getattr(self._vision, "mm_projector_type", None) == "patchmergerv2"
        model = self.model
        if ends_in_norm and rotation_file(model) and ROTATION not in description.of(model):
            yield (
                f"The model {model.model} is rotated, but lacks the {ROTATION} that turns its "
                "images alike. Add --language-model-only to serve its text."
            )

    @override
    def peak_bytes(self, num_tokens: int, tp_size: int) -> int:
        vision = self._vision
        width = vision.hidden_size
        num_patches = num_tokens * math.prod(vision.merge_kernel_size)
        # vLLM shares out the pictures instead if it cannot share out the heads.
        splits_pictures = self.splits_pictures or vision.num_attention_heads % tp_size != 0
        num_shards = 1 if splits_pictures else tp_size
        num_heads = vision.num_attention_heads // num_shards
        head_size = getattr(vision, "qkv_hidden_size", width) // vision.num_attention_heads

        # These count the values for each patch. Attention holds QKV, the turned Q and K, and its
        # output. A block also holds the tower's input, its own, and the norm of that.
        attention = 6 * num_heads * head_size + padded_values(num_patches, num_heads, head_size)
        mlp = width + 2 * vision.intermediate_size // num_shards
        peak = 3 * width + max(attention, mlp)
        pixel_bytes = 3 * vision.patch_size**2
        if splits_pictures:
            pixel_bytes *= 2  # A rank copies its own.
            # Each rank's result is padded to the largest and gathered, and then projected.
            peak = max(peak, (tp_size + 4) * width)

        activations = peak * get_dtype_size(self.model.dtype)
        return num_patches * (pixel_bytes + activations) + WORKSPACE_BYTES
