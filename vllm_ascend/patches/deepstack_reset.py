"""Clears the features that Qwen3-VL's tower left for the first layers, before each step.

Cause: the model clears them at the end of `forward`, behind a Python condition that a graph
freezes as false. After a graph has served part of an image, every later step would add that
image's features to its own rows. Remove when vLLM clears them outside the graph.
"""

from typing import Any

import torch
from vllm.model_executor.models.qwen3_vl import Qwen3VLForConditionalGeneration

_embed = Qwen3VLForConditionalGeneration.embed_input_ids


def _clear_and_embed(self: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    if self.use_deepstack:
        self._clear_deepstack_input_embeds(self.deepstack_input_embeds_num_tokens)
    return _embed(self, *args, **kwargs)


def apply() -> None:
    Qwen3VLForConditionalGeneration.embed_input_ids = _clear_and_embed
