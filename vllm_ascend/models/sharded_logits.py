"""Families that vLLM would sample whole on every rank, even when asked to shard the batch."""

import torch
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.models.glm4_moe import Glm4MoeForCausalLM
from vllm.model_executor.models.qwen3_moe import Qwen3MoeForCausalLM


class ShardedLogits:
    """vLLM's batch_shard.py looks for this method."""

    lm_head: ParallelLMHead
    logits_processor: LogitsProcessor

    def compute_logits_local(self, hidden_states: torch.Tensor) -> torch.Tensor:
        return self.logits_processor(self.lm_head, hidden_states, skip_gather=True)


class AscendQwen3Moe(Qwen3MoeForCausalLM, ShardedLogits):
    pass


class AscendGlm4Moe(Glm4MoeForCausalLM, ShardedLogits):
    pass
