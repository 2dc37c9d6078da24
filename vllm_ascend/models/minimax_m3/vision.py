"""The vision tower: vLLM's, with our rotary kernel in place of its two."""

from typing import Any

from torch import Tensor, nn
from transformers import MiniMaxM3VLVisionConfig
from typing_extensions import override
from vllm.models.minimax_m3.common.vision_tower import (
    MiniMaxVLAttention,
    MiniMaxVLVisionTransformer,
)

from vllm_ascend.ops.vision import GridAngles, rotate_and_attend


class GridSetup(nn.Module):
    """Stands for vLLM's `VitMropeSetup`, whose two results the encoder only hands on."""

    def __init__(self, config: MiniMaxM3VLVisionConfig) -> None:
        super().__init__()
        self._head_size = config.hidden_size // config.num_attention_heads
        self._base = config.rope_parameters["rope_theta"]

    def forward(
        self,
        inv_freq_t: Tensor,
        inv_freq_h: Tensor,
        inv_freq_w: Tensor,
        grid_thw: list[list[int]],
        spatial_merge_size: int,
    ) -> tuple[GridAngles, GridAngles]:
        angles = GridAngles.of_merged(
            grid_thw, spatial_merge_size, self._head_size, self._base, inv_freq_t.device
        )
        return angles, angles


class VisionAttention(MiniMaxVLAttention):
    @override
    def forward(self, x: Tensor, cu_seqlens: Tensor, angles: GridAngles, *unused: object) -> Tensor:
        qkv = self.qkv_proj(x.squeeze(1))[0]
        attn_output = rotate_and_attend(qkv, angles, cu_seqlens, self.attn.scale)
        return self.out_proj(attn_output)[0].unsqueeze(1)


class VisionTransformer(MiniMaxVLVisionTransformer):
    def __init__(self, config: MiniMaxM3VLVisionConfig, **options: Any) -> None:
        super().__init__(config, **options)
        self.mrope_setup = GridSetup(config)

    def warm_up(self) -> None:
        """Encodes a picture of one token."""
        side = self.spatial_merge_size
        pixels_per_patch = self.embeddings.patch_embedding.input_size
        self(self.pre_layrnorm.weight.new_zeros(side**2, pixels_per_patch), [[1, side, side]])
