"""What --enable-eplb takes of a card."""

from dataclasses import dataclass

import torch
from vllm.config import EPLBConfig

from vllm_ascend.ops.moe.balance import table_shape
from vllm_ascend.ops.moe.balance_weights import expert_tensors, like_layers

INT32 = 4
INT64 = 8


@dataclass(frozen=True)
class BalancerMemory:
    """Sizes are in bytes."""

    redundant_experts: int  # They are among the weights.
    buffers: int
    rearranging: int  # It is held for a moment, between two steps.


def balancer_memory(models: list[torch.nn.Module], config: EPLBConfig) -> BalancerMemory:
    redundant_experts = buffers = rearranging = 0
    for layers in (layers for model in models for layers in like_layers(model)):
        moe = layers[0].moe_config
        num_redundant = moe.num_experts - moe.num_logical_experts
        tensors = expert_tensors(layers[0].routed_experts)
        layer_bytes = sum(tensor.nbytes for tensor in tensors)
        redundant_experts += len(layers) * layer_bytes * num_redundant // moe.num_experts

        num_lines, width = table_shape(moe)
        our_table = num_lines * width * INT32
        vllms_table = moe.num_logical_experts * (num_redundant + 1) * INT64
        buffers += len(layers) * (our_table + vllms_table) + moe.max_num_tokens * INT32
        if config.rebalance:
            num_counts = config.window_size * len(layers) * moe.num_experts
            # One layer's experts arrive in a buffer, while the old ones still serve.
            buffers += layer_bytes + num_counts * INT32
            # vLLM sums the window by logical expert, with an index for every count.
            rearranging += num_counts * (INT32 + INT64)
    return BalancerMemory(redundant_experts, buffers, rearranging)
