"""DSpark's gated and recurrent Markov heads. vLLM has only the plain one."""

from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from typing_extensions import override
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.models.qwen3_dspark import DSparkMarkovHead


class MixedMarkovHead(DSparkMarkovHead):
    """Mixes the previous token's embedding with the draft's state before it becomes a bias.

    vLLM hands one vector to both heads, but confidence is trained on the embedding as it was.
    So that vector is the mixture, followed by the embedding.
    """

    def __init__(self, config: PreTrainedConfig, prefix: str) -> None:
        rank = config.markov_rank
        super().__init__(config.vocab_size, config.draft_vocab_size, rank, prefix)
        self.rank = rank
        self.is_recurrent = config.markov_head_type == "rnn"
        if self.is_recurrent:
            input_size, output_size = config.hidden_size + 2 * rank, 3 * rank
        else:
            input_size, output_size = config.hidden_size + rank, rank
        self.mix = ReplicatedLinear(
            input_size, output_size, return_bias=False, prefix=f"{prefix}.mix"
        )

    def step(
        self, prev_token_ids: Tensor, hidden_states: Tensor, state: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        embedding = self.embed(prev_token_ids)
        hidden_states = hidden_states.to(embedding.dtype)
        if self.is_recurrent:
            if state is None:
                state = torch.zeros_like(embedding)
            projected = self.mix(torch.cat([state, embedding, hidden_states], -1))
            gate, candidate, output = projected.chunk(3, -1)
            gate = gate.sigmoid()
            state = gate * state + (1 - gate) * candidate.tanh()
            mixture = output.tanh()
        else:
            gate = self.mix(torch.cat([hidden_states, embedding], -1)).sigmoid()
            mixture = gate * embedding
        return torch.cat([mixture, embedding], -1), state

    @override
    def bias(self, markov_embed: Tensor, *args: Any) -> Tensor:
        return super().bias(markov_embed[:, : self.rank], *args)

    @override
    def apply_bias_gathered(self, markov_embed: Tensor, *args: Any) -> Tensor:
        return super().apply_bias_gathered(markov_embed[:, : self.rank], *args)
