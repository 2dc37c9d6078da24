"""The target model: vLLM's, with our layers."""

from typing_extensions import override
from vllm.config import VllmConfig
from vllm.model_executor.layers.layernorm import GemmaRMSNorm
from vllm.model_executor.models.utils import WeightsMapper
from vllm.models.minimax_m3.common import mm_preprocess, vision_tower
from vllm.models.minimax_m3.nvidia import model as upstream
from vllm.multimodal import MULTIMODAL_REGISTRY

from vllm_ascend.models.encoder_warm_up import WarmsEncoder
from vllm_ascend.models.minimax_m3.layers import MLP, DecoderLayer, SelfAttention
from vllm_ascend.models.minimax_m3.processor import ProcessingInfo
from vllm_ascend.models.minimax_m3.vision import VisionAttention, VisionTransformer
from vllm_ascend.ops.moe.balance_weights import balanced_moe


class AscendMiniMaxM3Text(upstream.MiniMaxM3SparseForCausalLM):
    packed_modules_mapping = upstream.MiniMaxM3SparseForCausalLM.packed_modules_mapping | {
        "index_proj": ["index_q_proj", "index_k_proj"]
    }
    hf_to_vllm_mapper = upstream.MiniMaxM3SparseForCausalLM.hf_to_vllm_mapper | WeightsMapper(
        orig_to_new_prefix={"language_model.": ""},  # --hf-overrides may choose it for a release.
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


@MULTIMODAL_REGISTRY.register_processor(
    mm_preprocess.MiniMaxM3VLMultiModalProcessor,
    info=ProcessingInfo,
    dummy_inputs=mm_preprocess.MiniMaxM3VLDummyInputsBuilder,
)
class AscendMiniMaxM3(WarmsEncoder, upstream.MiniMaxM3SparseForConditionalGeneration):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        vars(vision_tower).update(
            MiniMaxVLAttention=VisionAttention, MiniMaxVLVisionTransformer=VisionTransformer
        )
        super().__init__(vllm_config=vllm_config, prefix=prefix)

    @override
    def encode_one_token(self) -> None:
        self.vision_tower.vision_model.warm_up()
