"""Qwen3-VL: vLLM's, mended for graphs and for the checkpoints that transformers saves."""

from typing import Any

import torch
from typing_extensions import override
from vllm.model_executor.models.qwen3_vl import Qwen3VLForConditionalGeneration
from vllm.model_executor.models.qwen3_vl_moe import Qwen3VLMoeForConditionalGeneration

from vllm_ascend.checkpoints import Weights


class AscendQwen3VL(Qwen3VLForConditionalGeneration):
    @override
    def embed_input_ids(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        """Clears the features that the tower left for the first layers of the step before.

        vLLM does so in `forward`, behind a condition that a graph freezes as false. Once a graph
        had served part of an image, every later step would add those features to its own rows.
        """
        self._clear_deepstack_input_embeds(getattr(self, "deepstack_input_embeds_num_tokens", 0))
        return super().embed_input_ids(*args, **kwargs)


class AscendQwen3VLMoe(AscendQwen3VL, Qwen3VLMoeForConditionalGeneration):
    @override
    def load_weights(self, weights: Weights) -> set[str]:
        return super().load_weights(self._as_published(weights))

    def _as_published(self, weights: Weights) -> Weights:
        """transformers saves the experts transposed, and tells the two forms by their shapes."""
        hidden_size = self.config.text_config.hidden_size
        intermediate_size = self.config.text_config.moe_intermediate_size
        transposed_shapes = {
            "gate_up_proj": (2 * intermediate_size, hidden_size),
            "down_proj": (hidden_size, intermediate_size),
        }
        for name, weight in weights:
            projection = name.rpartition(".experts.")[2]
            if weight.shape[1:] == transposed_shapes.get(projection):
                weight = weight.mT
            yield name, weight
