"""The vision tower that Qwen3-VL and Qwen3.5 share."""

from collections.abc import Iterator

from typing_extensions import override
from vllm.utils.torch_utils import get_dtype_size

from vllm_ascend.attention.dense.limits import WORKSPACE_BYTES
from vllm_ascend.models.towers import Tower
from vllm_ascend.ops.vision import padded_values


class QwenTower(Tower):
    @override
    def causes(self) -> Iterator[str]:
        # transformers assumes both for these families, and vLLM neither.
        rope = self.model.hf_text_config.rope_parameters
        if missing := [key for key in ("mrope_section", "mrope_interleaved") if not rope.get(key)]:
            yield (
                f"The model {self.model.model} does not set {' or '.join(missing)} in its rotary "
                "parameters, so vLLM would misplace images. Restore the published config.json."
            )

    @override
    def features_per_token(self) -> int:
        """A token has an embedding, and under deepstack a feature for each of the first layers."""
        return 1 + self._num_deepstack_levels()

    @override
    def peak_bytes(self, num_tokens: int, tp_size: int) -> int:
        vision = self.model.hf_config.vision_config
        num_patches = num_tokens * vision.spatial_merge_size**2
        num_shards = 1 if self.splits_pictures else tp_size
        num_heads = vision.num_heads // num_shards
        head_size = vision.hidden_size // vision.num_heads

        # These count the values for each patch. Attention holds QKV, Q and K before and after their
        # rotation, and its output.
        attention = 8 * num_heads * head_size + padded_values(num_patches, num_heads, head_size)
        mlp = vision.hidden_size + 2 * vision.intermediate_size // num_shards
        # A block also holds its input, the norm of that, and the positions.
        block = 3 * vision.hidden_size + head_size + max(attention, mlp)

        pixels_per_patch = vision.in_channels * vision.temporal_patch_size * vision.patch_size**2
        features = num_tokens * self._num_deepstack_levels() * vision.out_hidden_size
        activations = (num_patches * block + features) * get_dtype_size(self.model.dtype)
        return num_patches * pixels_per_patch + activations + WORKSPACE_BYTES

    def _num_deepstack_levels(self) -> int:
        return len(getattr(self.model.hf_config.vision_config, "deepstack_visual_indexes", ()))
