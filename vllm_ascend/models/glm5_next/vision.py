"""GLM-5.3-Flash's images: vLLM's tower, fed by transformers' processor.

vLLM prepares them only in its Rust front end. Its Python processor for GLM-4V takes them as well.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from typing_extensions import override
from vllm.config.multimodal import MultiModalDummyOptions
from vllm.inputs import MultiModalDataDict
from vllm.model_executor.models.glm4_1v import Glm4vDummyInputsBuilder
from vllm.models.glm5next.common import multimodal as upstream

from vllm_ascend.kernels.layers.norm_rotary import split_norm_rotate
from vllm_ascend.ops.vision import attend_within_frames


class VisionAttention(upstream.Glm5NextVisionAttention):
    @override
    def forward(  # type: ignore[override]
        self,
        x: Tensor,
        cu_seqlens: Tensor,
        rotary_pos_emb_cos_sin: Tensor,
        rotary_positions: Tensor,
        **unused: Any,
    ) -> Tensor:
        """vLLM's calls a CUDA kernel for the norms and the rotation."""
        num_heads = self.num_attention_heads_per_partition
        parts = split_norm_rotate(
            positions=rotary_positions,
            qkv=self.qkv(x)[0].flatten(1),
            q_weight=self.q_norm.weight,
            k_weight=self.k_norm.weight,
            eps=self.q_norm.variance_epsilon,
            cos_sin_cache=rotary_pos_emb_cos_sin,
            num_heads=num_heads,
            num_kv_heads=num_heads,
        )
        query, key, value = (part.unflatten(1, (num_heads, -1)) for part in parts)
        attn_output = attend_within_frames(query, key, value, cu_seqlens.tolist(), self.attn.scale)
        return self.proj(attn_output.view(len(x), 1, -1))[0]


# vLLM's tower names it, and has no hook for it.
vars(upstream).update(Glm5NextVisionAttention=VisionAttention)


class ImageInfo(upstream.Glm5NextProcessingInfo):
    @override
    def get_supported_mm_limits(self) -> Mapping[str, int | None]:
        """GLM-4V's processor cuts a frame's time to whole seconds, and this model reads tenths."""
        return {"image": None}

    @override
    def _get_image_max_pixels(self) -> int:
        """vLLM's obeys `max_pixels`, which transformers' processor does not."""
        processor = self.get_image_processor()
        options = self.ctx.get_merged_mm_kwargs({})
        max_tokens = options.get("max_image_tokens", processor.max_image_tokens)
        return max_tokens * self._pixels_per_token(processor)


class DummyImages(Glm4vDummyInputsBuilder):
    @override
    def get_dummy_mm_data(
        self, seq_len: int, mm_counts: Mapping[str, int], mm_options: MultiModalDummyOptions
    ) -> MultiModalDataDict:
        """vLLM's would search all lengths of video for the largest."""
        width, height = self.info.get_image_size_with_most_features()
        images = self._get_dummy_images(
            width=width,
            height=height,
            num_images=mm_counts.get("image", 0),
            overrides=mm_options.get("image"),
        )
        return {"image": images}
