"""The vision tower, as planning and refusing see it."""

from typing_extensions import override
from vllm.models.minimax_m3.common.vision_tower import VIT_CHUNK_PATCHES
from vllm.transformers_utils.processors.minimax_m3 import VIDEO_DETAIL_MAX_LONG_SIDE_PIXEL
from vllm.utils.torch_utils import get_dtype_size

from vllm_ascend.attention.dense.limits import WORKSPACE_BYTES
from vllm_ascend.models.towers import Tower
from vllm_ascend.ops.vision import padded_values


class MiniMaxTower(Tower):
    @override
    def peak_bytes(self, num_tokens: int, tp_size: int) -> int:
        config = self.model.hf_config
        vision = config.vision_config
        width, text_width = vision.hidden_size, self.model.get_hidden_size()
        item_size = get_dtype_size(self.model.dtype)
        patches_per_token = vision.spatial_merge_size**2
        num_patches = num_tokens * patches_per_token
        in_a_pass = min(num_patches, self._most_patches_in_a_pass())
        num_shards = 1 if self.splits_pictures else tp_size
        num_heads = vision.num_attention_heads // num_shards
        head_size = width // vision.num_attention_heads

        # These count the values for each patch. Attention holds QKV, the turned Q and K, and its
        # output. A block also holds the tower's input, its own, and the norm of that.
        attention = 6 * num_heads * head_size + padded_values(in_a_pass, num_heads, head_size)
        mlp = width + 2 * vision.intermediate_size // num_shards
        block = 3 * width + max(attention, mlp)
        # The projector widens every patch, before four are merged.
        widened = config.projector_hidden_size // num_shards
        projector = width + widened + max(widened, text_width)
        pixels = vision.num_channels * vision.temporal_patch_size * vision.patch_size**2
        embedding_bytes = 4 * (pixels + width) + item_size * width  # It runs in fp32.
        pass_bytes = max(
            in_a_pass * max(embedding_bytes, item_size * block),
            min(in_a_pass, VIT_CHUNK_PATCHES) * item_size * projector,
        )

        result_bytes = num_tokens * text_width * item_size
        pixel_bytes = num_patches * pixels * item_size
        if in_a_pass < num_patches:
            pass_bytes += result_bytes
        if self.splits_pictures:
            pixel_bytes *= 2  # A rank copies its own.
            # Each rank's result is padded to the largest and gathered.
            pass_bytes = max(pass_bytes, (tp_size + 2) * result_bytes)
        return pixel_bytes + pass_bytes + WORKSPACE_BYTES

    def _most_patches_in_a_pass(self) -> int:
        """vLLM encodes more in several passes, but never cuts frames that attend to each other."""
        if not self.model.get_multimodal_config().get_limit_per_prompt("video"):
            return VIT_CHUNK_PATCHES
        vision = self.model.hf_config.vision_config
        num_frames = getattr(vision, "vision_segment_max_frames", None) or self.model.max_model_len
        side = VIDEO_DETAIL_MAX_LONG_SIDE_PIXEL["high"] // vision.patch_size
        return max(VIT_CHUNK_PATCHES, num_frames * side**2)
