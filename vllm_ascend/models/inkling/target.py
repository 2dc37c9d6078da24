"""The target model."""

from torch import Tensor, nn
from transformers import InklingTextConfig
from typing_extensions import override
from vllm.config import VllmConfig
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)
from vllm.model_executor.models.interfaces import SupportsMultiModal
from vllm.model_executor.models.utils import AutoWeightsLoader, WeightsMapper, maybe_prefix
from vllm.models.inkling.common.mm_preprocess import (
    InklingDummyInputsBuilder,
    InklingMultiModalProcessor,
    InklingProcessingInfo,
)
from vllm.multimodal import MULTIMODAL_REGISTRY

from vllm_ascend.checkpoints import Weights
from vllm_ascend.models.inkling.layer import InklingDecoderLayer
from vllm_ascend.models.inkling.mlp import InklingMLP, InklingMoE
from vllm_ascend.models.inkling.weights import LAYER_NAMES, in_vllm_layout
from vllm_ascend.models.sharded_logits import ShardedLogits


def logits_processor_of(config: InklingTextConfig) -> LogitsProcessor:
    vocab_size = config.unpadded_vocab_size or config.vocab_size
    return LogitsProcessor(vocab_size, scale=1 / config.logits_mup_width_multiplier)


class InklingModel(nn.Module):
    def __init__(self, vllm_config: VllmConfig, prefix: str) -> None:
        super().__init__()
        self.config = config = vllm_config.model_config.hf_text_config
        self.embed_tokens = VocabParallelEmbedding(config.vocab_size, config.hidden_size)
        self.embed_norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.layers = nn.ModuleList()
        for index, layer_type in enumerate(config.layer_types):
            name = f"{prefix}.layers.{index}"
            mlp: nn.Module
            if config.mlp_layer_types[index] == "dense":
                mlp = InklingMLP(config, f"{name}.mlp")
            else:
                mlp = InklingMoE(vllm_config, f"{name}.mlp")
            is_window = layer_type == "hybrid_sliding"
            self.layers.append(InklingDecoderLayer(config, is_window, mlp, name))
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps)

    def forward(self, hidden_states: Tensor, positions: Tensor) -> Tensor:
        log_scaling = self._log_scaling(positions)
        residual = None
        for layer in self.layers:
            hidden_states, residual = layer(hidden_states, residual, log_scaling)
        return self.norm(hidden_states, residual)[0]

    def _log_scaling(self, positions: Tensor) -> Tensor | None:
        """Sharpens the layers that see every key, once a request is longer than some floor."""
        floor = self.config.log_scaling_n_floor
        if floor is None:
            return None
        excess = ((positions.float() + 1) / floor).clamp_(min=1).log_()
        return (1 + self.config.log_scaling_alpha * excess)[:, None, None]


# vLLM's processor says which inputs the checkpoint takes, so that they are refused by name.
@MULTIMODAL_REGISTRY.register_processor(
    InklingMultiModalProcessor, info=InklingProcessingInfo, dummy_inputs=InklingDummyInputsBuilder
)
class AscendInkling(nn.Module, SupportsMultiModal, ShardedLogits):
    # vLLM also renames a release's list of unquantised layers with this.
    hf_to_vllm_mapper = LAYER_NAMES | WeightsMapper(
        orig_to_new_prefix={
            "model.audio.": None,
            "model.llm.embed.": "model.embed_tokens.",
            "model.llm.unembed.": "lm_head.",
            "model.llm.": "model.",
        }
    )

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        self._keys_to_ignore_on_load_unexpected = [r"^model\.audio\."]
        self.config = vllm_config.model_config.hf_text_config
        self.model = InklingModel(vllm_config, maybe_prefix(prefix, "model"))
        self.logits_processor = logits_processor_of(self.config)
        self.lm_head = ParallelLMHead(self.logits_processor.vocab_size, self.config.hidden_size)

    @override
    def get_language_model(self) -> nn.Module:
        return self

    @override
    def embed_input_ids(self, input_ids: Tensor, *args: object, **kwargs: object) -> Tensor:
        return self.model.embed_norm(self.model.embed_tokens(input_ids))

    def forward(
        self,
        input_ids: Tensor,
        positions: Tensor,
        intermediate_tensors: None = None,
        inputs_embeds: Tensor | None = None,
    ) -> Tensor:
        if inputs_embeds is None:
            inputs_embeds = self.embed_input_ids(input_ids)
        return self.model(inputs_embeds, positions)

    def compute_logits(self, hidden_states: Tensor) -> Tensor | None:
        return self.logits_processor(self.lm_head, hidden_states)

    def load_weights(self, weights: Weights) -> set[str]:
        def without_padding() -> Weights:
            for name, weight in in_vllm_layout(weights):
                is_head = name == "model.llm.unembed.weight"
                yield name, weight[: self.lm_head.org_vocab_size] if is_head else weight

        return AutoWeightsLoader(self).load_weights(
            without_padding(), mapper=self.hf_to_vllm_mapper
        )
