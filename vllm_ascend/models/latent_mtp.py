"""The MTP drafts of the families with latent attention."""

import functools
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override
from vllm.config import VllmConfig
from vllm.model_executor.model_loader.weight_utils import default_weight_loader
from vllm.model_executor.models.deepseek_mtp import DeepSeekMTP, DeepSeekMultiTokenPredictorLayer
from vllm.model_executor.models.glm4_moe_lite_mtp import Glm4MoeLiteMTP

from vllm_ascend.checkpoints import Weights, description
from vllm_ascend.models.deepseek import MTP_ROTATION
from vllm_ascend.models.mtp import AscendMtp


class AscendDeepSeekMtp(AscendMtp, DeepSeekMTP):
    """ModelSlim's rotation folds each final norm into its head, so the two heads then differ.

    The target's states lose that norm's weight too. For GLM-5 it saves a matrix that restores it.
    """

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        for part in self.model.layers.values():
            # In fp16 vLLM shrinks each layer's output, and only layer 0's residual to match.
            part.mtp_block.layer_idx = 0
        saved = description.of(vllm_config.model_config)
        layer, width = self.config.num_hidden_layers, self.config.hidden_size
        self.has_own_lm_head = f"model.layers.{layer}.shared_head.head.weight" in saved
        self.rot = torch.nn.Linear(width, width, bias=False) if saved.get("is_rot_used") else None

    @override
    def load_weights(self, weights: Weights) -> set[str]:
        restored = set()

        def others() -> Weights:
            for name, weight in weights:
                if name == MTP_ROTATION and self.rot is not None:
                    default_weight_loader(self.rot.weight, weight)
                    restored.add(name)
                else:
                    yield name, weight

        return super().load_weights(others()) | restored

    @override
    def forward(self, *args: Any, hidden_states: Tensor, **kwargs: Any) -> Any:
        states = hidden_states if self.rot is None else self.rot(hidden_states)
        return super().forward(*args, hidden_states=states, **kwargs)


class AscendGlm4MoeLiteMtp(AscendMtp, Glm4MoeLiteMTP):
    """vLLM's layer assigns through a mask, which waits for the device. DeepSeek's does not."""

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        for layer in self.model.layers.values():
            layer.mtp_block.use_sequence_parallel_moe = False  # Its experts join their own rows.
            layer.forward = functools.partial(_as_deepseek, layer)


def _as_deepseek(layer: torch.nn.Module, *args: Any) -> tuple[Tensor, Tensor]:
    normed = DeepSeekMultiTokenPredictorLayer.forward(layer, *args)[1]
    return normed, normed
