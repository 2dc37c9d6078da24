"""DSpark's gated and recurrent Markov heads. vLLM has only the plain one."""

from typing import Any

import torch
from torch import Tensor
from typing_extensions import override
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.models.qwen3_dspark import DSparkMarkovHead


class MixedMarkovHead(DSparkMarkovHead):
    """Mixes the previous token's embedding with the draft's state before it becomes a bias.

    vLLM hands one vector to both heads, but confidence is trained on the embedding as it was.
    So that vector is the mixture, followed by the embedding.
    """

    def __init__(self, config: Any, prefix: str) -> None:
        self.rank, self.recurrent = config.markov_rank, config.markov_head_type == "rnn"
        super().__init__(config.vocab_size, config.draft_vocab_size, self.rank, prefix)
        self.mix = ReplicatedLinear(
            config.hidden_size + self.rank * (2 if self.recurrent else 1),
            self.rank * (3 if self.recurrent else 1),
            return_bias=False,
            prefix=f"{prefix}.mix",
        )

    def step(
        self, previous: Tensor, hidden: Tensor, state: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        embedding = self.embed(previous)
        hidden = hidden.to(embedding.dtype)
        if self.recurrent:
            state = torch.zeros_like(embedding) if state is None else state
            keep, new, output = self.mix(torch.cat([state, embedding, hidden], -1)).chunk(3, -1)
            keep = keep.sigmoid()
            state, mixture = keep * state + (1 - keep) * new.tanh(), output.tanh()
        else:
            mixture = self.mix(torch.cat([hidden, embedding], -1)).sigmoid() * embedding
        return torch.cat([mixture, embedding], -1), state

    @override
    def bias(self, markov_embed: Tensor, *args: Any) -> Tensor:
        return super().bias(markov_embed[:, : self.rank], *args)

    @override
    def apply_bias_gathered(self, markov_embed: Tensor, *args: Any) -> Tensor:
        return super().apply_bias_gathered(markov_embed[:, : self.rank], *args)
