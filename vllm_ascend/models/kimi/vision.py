"""MoonViT, the vision tower of Kimi-K2.5 and K3: vLLM's, without complex numbers or resampling."""

from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import override
from vllm.config import VllmConfig
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.models import kimi_k25_vit as upstream
from vllm.model_executor.models.kimi_k25 import KimiK25ForConditionalGeneration
from vllm.model_executor.models.utils import StageMissingLayer, maybe_prefix

from vllm_ascend.checkpoints import description
from vllm_ascend.models.encoder_warm_up import WarmsEncoder
from vllm_ascend.models.kimi.tower import ROTATION, vision_config_of
from vllm_ascend.ops.vision import GridAngles, resample_grid, rotate_and_attend

make_upstream_norm = upstream._make_vision_norm


class GridRotary(upstream.Rope2DPosEmbRepeated):
    @override
    def get_freqs_cis(self, grid_thws: list[list[int]], device: torch.device) -> GridAngles:
        """The encoder only hands the result on to its layers."""
        return GridAngles.of(grid_thws, self.dim, self.theta_base, device)


class EncoderLayer(upstream.MoonViTEncoderLayer):
    @override
    def attention_qkvpacked(  # type: ignore[override]
        self, x: Tensor, cu_seqlens: Tensor, rope_freqs_cis: GridAngles, **unused: Any
    ) -> Tensor:
        attn_output = rotate_and_attend(
            self.wqkv(x)[0], rope_freqs_cis, cu_seqlens, self.attn.scale
        )
        return self.wo(attn_output)[0]


def _make_norm(norm_type: str, hidden_dim: int) -> nn.Module:
    """PyTorch's RMS norm would take several passes over an fp32 copy. This is its default eps."""
    if norm_type == "rmsnorm":
        return RMSNorm(hidden_dim, eps=torch.finfo(torch.float32).eps)
    return make_upstream_norm(norm_type, hidden_dim)


# vLLM's tower names these, and has no hook for them.
vars(upstream).update(
    Rope2DPosEmbRepeated=GridRotary,
    MoonViTEncoderLayer=EncoderLayer,
    get_rope_shape=resample_grid,
    _make_vision_norm=_make_norm,
)


class Projector(upstream.KimiK25MultiModalProjector):
    def __init__(self, *, is_rotated: bool, out_hidden_size: int, **options: Any) -> None:
        super().__init__(out_hidden_size=out_hidden_size, **options)
        # vLLM casts the input to the dtype of the first parameter, so the norm must come first.
        for name in ("linear_1", "linear_2"):
            self._modules[name] = self._modules.pop(name)
        self.rot_proj = None
        if is_rotated:
            self.rot_proj = ReplicatedLinear(
                out_hidden_size, out_hidden_size, bias=False, return_bias=False
            )

    @override
    def forward(self, image_features: Tensor) -> Tensor:
        embeddings = super().forward(image_features)
        return embeddings if self.rot_proj is None else self.rot_proj(embeddings)


class WithMoonVit(WarmsEncoder):
    """A mixin that goes before vLLM's Kimi-K2.5 or K3."""

    def __init__(self, vllm_config: VllmConfig, prefix: str = "") -> None:
        model_config = vllm_config.model_config
        vision_config = vision_config_of(model_config)
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        if isinstance(self.mm_projector, StageMissingLayer):
            return
        # vLLM's projector has no place for a rotation, and has had any int8 layer's scales cast.
        self.mm_projector: nn.Module = Projector(
            config=vision_config,
            out_hidden_size=model_config.get_hidden_size(),
            is_rotated=ROTATION in description.of(model_config),
            use_data_parallel=self.use_data_parallel,
            quant_config=self._maybe_ignore_quant_config(vllm_config.quant_config),
            prefix=maybe_prefix(prefix, "mm_projector"),
        )

    @override
    def encode_one_token(self) -> None:
        encoder = self.vision_tower.encoder
        norm_weight = encoder.final_layernorm.weight
        encoder(norm_weight.new_zeros(4, len(norm_weight)), [[1, 2, 2]])

    @property
    def device(self) -> torch.device:
        """vLLM moves the tower here as it builds it. That must be no card while `plan` builds."""
        return torch.get_default_device()

    @device.setter
    def device(self, card: object) -> None:
        pass


class AscendKimiK25(WithMoonVit, KimiK25ForConditionalGeneration):
    pass
