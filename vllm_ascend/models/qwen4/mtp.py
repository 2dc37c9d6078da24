"""The MTP layer, which reads all of the target's residual streams."""

from torch import Tensor
from typing_extensions import override
from vllm import ir
from vllm.config import VllmConfig
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)
from vllm.model_executor.models.utils import WeightsMapper
from vllm.models.qwen4_exp.xpu import mtp as upstream

from vllm_ascend.checkpoints import Weights
from vllm_ascend.models.mtp import EMBEDDING, HEAD, AscendMtp
from vllm_ascend.models.qwen4.target import Decoder, Streams


def _draft_config(config: VllmConfig, first_layer: int, num_layers: int) -> VllmConfig:
    """The target's will do, once its quantisation knows the layers by vLLM's numbers."""
    if config.quant_config is not None:
        names = {f"mtp.layers.{i}.": f"mtp.layers.{first_layer + i}." for i in range(num_layers)}
        config.quant_config.apply_vllm_mapper(WeightsMapper(orig_to_new_prefix=names))
    return config


def _norm_inputs(
    embeddings: Tensor, streams: Tensor, embedding_weight: Tensor, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """vLLM's kernel would hold all of a row's streams at once."""
    return (
        ir.ops.rms_norm(embeddings, embedding_weight + 1, eps),
        ir.ops.rms_norm(streams, weight + 1, eps),
    )


class Predictor(upstream.Qwen4ExpMultiTokenPredictor):
    _keys_to_ignore_on_load_unexpected = Decoder._keys_to_ignore_on_load_unexpected

    @override
    def compact_topk_indices(self, row_indices: Tensor) -> None:
        """Each pass chooses its own groups, whatever index_share_for_mtp_iteration says."""


# vLLM's model names these, and has no hook for them. The buffer for a shared choice of groups is
# left without columns.
vars(upstream).update(
    GatedResidual=Streams,
    Qwen4ExpMultiTokenPredictor=Predictor,
    _make_draft_vllm_config=_draft_config,
    fused_pre_fc_norms_split=_norm_inputs,
    get_qsa_topk_buffer_width=lambda config: 0,
)


class _WithVocabulary(upstream.Qwen4ExpMTP):
    """vLLM's has no embedding or head until it gets the target's, and a last stage lacks one."""

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        sizes = self.config.vocab_size, self.config.hidden_size
        self.model.embed_tokens = VocabParallelEmbedding(*sizes)
        self.lm_head = ParallelLMHead(*sizes)

    @override
    def load_weights(self, weights: Weights) -> set[str]:
        loaded: set[str] = set()
        return super().load_weights(self._loading_vocabulary(weights, loaded)) | loaded

    def _loading_vocabulary(self, weights: Weights, loaded: set[str]) -> Weights:
        places = {EMBEDDING: "model.embed_tokens.weight", HEAD: "lm_head.weight"}
        for name, weight in weights:
            place = next((places[part] for part in places if part.search(name)), None)
            if place is None:
                yield name, weight
                continue
            parameter = self.get_parameter(place)
            parameter.weight_loader(parameter, weight)
            loaded.add(place)


class AscendQwen4Mtp(AscendMtp, _WithVocabulary):
    pass
