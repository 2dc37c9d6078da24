"""GLM-5.3-Flash's vision tower, as planning and refusing see it."""

from collections.abc import Iterator

from typing_extensions import override
from vllm.utils.torch_utils import get_dtype_size

from vllm_ascend.attention.dense.limits import WORKSPACE_BYTES
from vllm_ascend.checkpoints import description
from vllm_ascend.models.towers import Tower
from vllm_ascend.ops.vision import padded_values


class GlmTower(Tower):
    @override
    def causes(self) -> Iterator[str]:
        described = description.of(self.model)
        if any(kind != "FLOAT" for name, kind in described.items() if "visual." in name):
            yield (
                f"The model {self.model.model} has a quantised vision tower, which vLLM's "
                "GLM-5.3-Flash cannot load. Add --language-model-only to serve its text."
            )

    @override
    def peak_bytes(self, num_tokens: int, tp_size: int) -> int:
        vision = self.model.hf_config.vision_config
        width, patches_per_token = vision.hidden_size, vision.spatial_merge_size**2
        num_patches = num_tokens * patches_per_token
        num_shards = 1 if self.splits_pictures else tp_size
        num_heads, head_size = vision.num_heads // num_shards, width // vision.num_heads

        # These count the values for each patch. Attention holds QKV before and after its norms,
        # and then the latter and its output. A block also holds its input, the residual and a norm.
        heads_width = num_heads * head_size
        padded = padded_values(num_patches, num_heads, head_size)
        attention = 3 * width + max(6 * heads_width, 4 * heads_width + padded)
        mlp = 3 * width + 3 * vision.intermediate_size // num_shards
        merger_width = 3 * vision.projection_intermediate_size // num_shards
        merger = width + (3 * vision.out_hidden_size + merger_width) // patches_per_token

        pixels = vision.in_channels * vision.temporal_patch_size * vision.patch_size**2
        kept = pixels + 2 * head_size  # The second are the angles.
        value_bytes = num_patches * get_dtype_size(self.model.dtype)
        peak = max(attention * value_bytes + WORKSPACE_BYTES, max(mlp, merger) * value_bytes)
        return kept * value_bytes + peak
