"""The target model, for text alone."""

from torch import Tensor, nn
from typing_extensions import override
from vllm.config import VllmConfig
from vllm.model_executor.layers.layernorm import GemmaRMSNorm
from vllm.model_executor.models.interfaces import SupportsMultiModal
from vllm.model_executor.models.utils import WeightsMapper
from vllm.models.minimax_m3.common.mm_preprocess import (
    MiniMaxM3VLDummyInputsBuilder,
    MiniMaxM3VLMultiModalProcessor,
    MiniMaxM3VLProcessingInfo,
)
from vllm.models.minimax_m3.nvidia import model as upstream
from vllm.multimodal import MULTIMODAL_REGISTRY

from vllm_ascend.models.minimax_m3.layers import MLP, DecoderLayer, SelfAttention
from vllm_ascend.ops.moe.balance_weights import balanced_moe


# vLLM's processor says which inputs the checkpoint takes, so that they are refused by name.
@MULTIMODAL_REGISTRY.register_processor(
    MiniMaxM3VLMultiModalProcessor,
    info=MiniMaxM3VLProcessingInfo,
    dummy_inputs=MiniMaxM3VLDummyInputsBuilder,
)
class AscendMiniMaxM3(upstream.MiniMaxM3SparseForCausalLM, SupportsMultiModal):
    packed_modules_mapping = upstream.MiniMaxM3SparseForCausalLM.packed_modules_mapping | {
        "index_proj": ["index_q_proj", "index_k_proj"]
    }
    hf_to_vllm_mapper = upstream.MiniMaxM3SparseForCausalLM.hf_to_vllm_mapper | WeightsMapper(
        orig_to_new_prefix={"language_model.": "", "patch_merge_mlp.": None},
        orig_to_new_stacked={
            ".index_q_proj": (".index_proj", 0),
            ".index_k_proj": (".index_proj", 1),
        },
    )

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        # vLLM's model names these classes, and has no registry for them.
        vars(upstream).update(
            FusedMoEFactory=balanced_moe,
            MiniMAXGemmaRMSNorm=GemmaRMSNorm,
            MiniMaxM3Attention=SelfAttention,
            MiniMaxM3DecoderLayer=DecoderLayer,
            MiniMaxM3MLP=MLP,
            MiniMaxM3SparseAttention=SelfAttention,
        )
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        self.model.topk_indices_buffer = None  # Only vLLM's own attention reads it.
        self._keys_to_ignore_on_load_unexpected = [r"^patch_merge_mlp\."]

    @override
    def get_language_model(self) -> nn.Module:
        return self

    @override
    def embed_input_ids(self, input_ids: Tensor, *args: object, **kwargs: object) -> Tensor:
        return super().embed_input_ids(input_ids)
