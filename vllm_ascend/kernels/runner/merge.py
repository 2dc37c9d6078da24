"""Puts a tower's embeddings into a step's rows.

vLLM assigns by a mask on the host. torch_npu uploads it and waits for the device to list its rows
(op-plugin's AdvancedIndex.cpp), so the host would stand still for as long as the tower runs.
"""

from torch import Tensor
from vllm.model_executor.models.utils import _flatten_embeddings
from vllm.multimodal.inputs import NestedTensors
from vllm.utils.torch_utils import async_tensor_h2d


def merge_embeddings(
    inputs_embeds: Tensor, multimodal_embeddings: NestedTensors, is_multimodal: Tensor
) -> Tensor:
    if len(multimodal_embeddings):
        rows = async_tensor_h2d(is_multimodal.nonzero()[:, 0], inputs_embeds.device)
        inputs_embeds[rows] = _flatten_embeddings(multimodal_embeddings).to(inputs_embeds.dtype)
    return inputs_embeds
