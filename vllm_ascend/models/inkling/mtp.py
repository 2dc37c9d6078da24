"""The MTP modules, as vLLM defines them.

transformers' differ: they leave out the target's norm of the embedding, and scale the attention of
long requests as the target does.
"""

import re

import torch
from torch import Tensor, nn
from transformers import InklingTextConfig
from vllm.config import VllmConfig
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)
from vllm.model_executor.models.utils import AutoWeightsLoader, WeightsMapper, maybe_prefix

from vllm_ascend.checkpoints import Weights
from vllm_ascend.models.inkling.layer import InklingDecoderLayer
from vllm_ascend.models.inkling.mlp import InklingMLP
from vllm_ascend.models.inkling.target import logits_processor_of
from vllm_ascend.models.inkling.weights import LAYER_NAMES, in_vllm_layout
from vllm_ascend.spec_decode.configs import AscendMtpConfig
from vllm_ascend.spec_decode.options import model_draft_tokens

NAMES = LAYER_NAMES | WeightsMapper(
    orig_to_new_prefix={"model.mtp.": "model.", "model.llm.": "model."}
)


class MtpModule(nn.Module):
    def __init__(self, config: InklingTextConfig, is_window: bool, prefix: str) -> None:
        super().__init__()
        hidden_size = config.hidden_size
        self.hidden_norm = RMSNorm(hidden_size, config.rms_norm_eps)
        self.embed_norm = RMSNorm(hidden_size, config.rms_norm_eps)
        self.input_proj = ReplicatedLinear(
            2 * hidden_size,
            hidden_size,
            bias=False,
            return_bias=False,
            prefix=f"{prefix}.input_proj",
        )
        block = f"{prefix}.transformer_block"
        mlp = InklingMLP(config, f"{block}.mlp")
        self.transformer_block = InklingDecoderLayer(config, is_window, mlp, block)

    def forward(self, hidden_states: Tensor, embeddings: Tensor) -> Tensor:
        joined = torch.cat([self.hidden_norm(hidden_states), self.embed_norm(embeddings)], dim=1)
        hidden_states, residual = self.transformer_block(self.input_proj(joined), None)
        return hidden_states + residual


class MtpModules(nn.Module):
    embed_tokens: VocabParallelEmbedding  # vLLM gives it the target's.

    def __init__(self, config: InklingTextConfig, num_modules: int, prefix: str) -> None:
        super().__init__()
        self.embed_norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.layers = nn.ModuleList(
            MtpModule(config, index in config.local_layer_ids, f"{prefix}.layers.{index}")
            for index in range(num_modules)
        )
        self.chain_norm: nn.Module = nn.Identity()
        if config.chain_hidden_post_norm:
            self.chain_norm = RMSNorm(config.hidden_size, config.rms_norm_eps)


class AscendInklingMtp(nn.Module):
    """It builds only the modules that K passes run."""

    speculator_config_class = AscendMtpConfig
    draft_id_to_target_id = None  # It scores the whole vocabulary.
    own_rot = None  # It is never rotated.
    lm_head: ParallelLMHead  # vLLM gives it the target's.

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        spec = vllm_config.speculative_config
        assert spec is not None
        self.config = spec.draft_model_config.hf_config
        num_modules = model_draft_tokens(spec)
        self.model = MtpModules(self.config, num_modules, maybe_prefix(prefix, "model"))
        self.logits_processor = logits_processor_of(self.config)
        built = "|".join(map(str, range(num_modules)))
        self._own_names = re.compile(
            rf"model\.(llm\.embed_norm|mtp\.chain_norm|mtp\.layers\.({built}))\."
        )
        self._keys_to_ignore_on_load_unexpected = [f"^(?!{self._own_names.pattern})"]

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        return self.model.embed_norm(self.model.embed_tokens(input_ids))

    def forward(
        self,
        input_ids: Tensor,
        positions: Tensor,
        hidden_states: Tensor,
        inputs_embeds: Tensor | None = None,
        spec_step_idx: int = 0,
    ) -> Tensor:
        module = self.model.layers[spec_step_idx]
        return self.model.chain_norm(module(hidden_states, self.embed_input_ids(input_ids)))

    def compute_logits(self, hidden_states: Tensor, spec_step_idx: int = 0) -> Tensor | None:
        return self.logits_processor(self.lm_head, hidden_states)

    def get_top_tokens(self, hidden_states: Tensor, spec_step_idx: int = 0) -> Tensor:
        return self.logits_processor.get_top_tokens(self.lm_head, hidden_states)

    def load_weights(self, weights: Weights) -> set[str]:
        own_weights = ((name, weight) for name, weight in weights if self._own_names.match(name))
        return AutoWeightsLoader(self).load_weights(in_vllm_layout(own_weights), mapper=NAMES)
