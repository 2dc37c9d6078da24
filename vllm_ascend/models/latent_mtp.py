"""The MTP drafts of the families with latent attention."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from typing_extensions import override
from vllm.config import SpeculativeConfig, VllmConfig
from vllm.model_executor.model_loader.weight_utils import default_weight_loader
from vllm.model_executor.models.deepseek_mtp import DeepSeekMTP, DeepSeekMultiTokenPredictorLayer
from vllm.model_executor.models.glm4_moe_lite_mtp import Glm4MoeLiteMTP

from vllm_ascend.checkpoints import Weights, description
from vllm_ascend.checkpoints.description import ROTATED_NORM
from vllm_ascend.models.mtp import AscendMtp
from vllm_ascend.spec_decode.options import model_draft_tokens


def shares_topk_indices(spec: SpeculativeConfig) -> bool:
    """vLLM writes the option of --speculative-config into the draft's configuration alone."""
    return getattr(spec.draft_model_config.hf_config, "index_share_for_mtp_iteration", False)


class RotatedMtp(AscendMtp):
    """ModelSlim's rotation takes each final norm's weight out of the states that this layer reads.

    For GLM-5 it saves `rot`, a matrix that restores the target's. Later passes read this layer's
    own states, and quantization/rotation.py derives `own_rot` for those.
    """

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        spec = vllm_config.speculative_config
        assert spec is not None
        self.rot: torch.nn.Linear | None = None
        if description.of(vllm_config.model_config).get("is_rot_used"):
            hidden_size = self.config.hidden_size
            self.rot = torch.nn.Linear(hidden_size, hidden_size, bias=False)
            if model_draft_tokens(spec) > 1:
                self.own_rot = torch.empty(hidden_size, hidden_size)

    @override
    def load_weights(self, weights: Weights) -> set[str]:
        loaded_here = set()

        def other_weights() -> Weights:
            for name, weight in weights:
                if name == ROTATED_NORM and self.rot is not None:
                    # A layerwise reload gives the parameter a loader, and sees nothing else.
                    weight_loader = getattr(self.rot.weight, "weight_loader", default_weight_loader)
                    weight_loader(self.rot.weight, weight)
                    loaded_here.add(name)
                else:
                    yield name, weight

        return super().load_weights(other_weights()) | loaded_here

    @override
    def forward(
        self,
        input_ids: Tensor | None,
        positions: Tensor,
        hidden_states: Tensor,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor | tuple[Tensor, Tensor]:
        if self.rot is not None:
            matrix = self.rot.weight if self.is_first_pass else self.own_rot
            hidden_states = F.linear(hidden_states, matrix)
        return super().forward(input_ids, positions, hidden_states, *args, **kwargs)


# As vLLM's own, its forward differs from SupportsPP's.
class AscendDeepSeekMtp(RotatedMtp, DeepSeekMTP):  # type: ignore[misc]
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        spec = vllm_config.speculative_config
        assert spec is not None
        for layer in self.model.layers.values():
            # In fp16 vLLM shrinks each layer's output, and only layer 0's residual to match.
            layer.mtp_block.layer_idx = 0
            layer.mtp_block.self_attn.mla_attn.shares_topk_indices = shares_topk_indices(spec)


class AscendGlm4MoeLiteMtp(AscendMtp, Glm4MoeLiteMTP):
    """vLLM's layer assigns through a mask, which waits for the device. DeepSeek's does not."""

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        for layer in self.model.layers.values():
            layer.mtp_block.use_sequence_parallel_moe = False  # Its experts join their own rows.
            layer.forward = functools.partial(_forward_as_deepseek, layer)


def _forward_as_deepseek(layer: torch.nn.Module, *args: Any) -> tuple[Tensor, Tensor]:
    normed_states = DeepSeekMultiTokenPredictorLayer.forward(layer, *args)[1]
    return normed_states, normed_states
