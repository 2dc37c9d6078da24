"""vLLM's model for XPUs, which of its three is built from the most portable layers."""

from torch import Tensor
from typing_extensions import override
from vllm.config import VllmConfig
from vllm.models.qwen4_exp.xpu import model as upstream

from vllm_ascend.attention.ngram.layer import NgramLayer, NgramModelState
from vllm_ascend.models.qwen3_vl import AscendQwen3VL
from vllm_ascend.models.qwen4.layers import SparseAttention, Streams
from vllm_ascend.models.sharded_logits import ShardedLogits


class Decoder(upstream.Qwen4ExpModel):
    # Tables that some checkpoints have, and that the model computes for itself.
    _keys_to_ignore_on_load_unexpected = [
        r"\.hashstats_",
        r"\.token_lookup",
        r"hyper_connection_mixer\.block_inject_weight",
    ]

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        self.topk_indices_buffer = None  # No layer repeats another's choice.


# vLLM's model names these, and has no hook for them.
vars(upstream).update(
    GatedResidual=Streams,
    Qwen4ExpModel=Decoder,
    Qwen4ExpPLELayer=NgramLayer,
    Qwen4ExpQSAAttention=SparseAttention,
)


class AscendQwen4Text(upstream.Qwen4ExpForCausalLM, ShardedLogits):
    @staticmethod
    @override
    def get_model_state_cls() -> type[NgramModelState]:
        return NgramModelState


class AscendQwen4(AscendQwen3VL, upstream.Qwen4ExpForConditionalGeneration):
    @staticmethod
    @override
    def get_model_state_cls() -> type[NgramModelState]:
        return NgramModelState

    @override
    def compute_logits_local(self, hidden_states: Tensor) -> Tensor:
        return ShardedLogits.compute_logits_local(self.language_model, hidden_states)
