"""vLLM's GLM-5.3-Flash, with our attention in place of the kernels of other devices."""

import copy

from torch import Tensor
from typing_extensions import override
from vllm.config import VllmConfig
from vllm.model_executor.models.glm4_1v import Glm4vMultiModalProcessor
from vllm.model_executor.models.utils import WeightsMapper
from vllm.models.glm5next.common import model as upstream
from vllm.multimodal import MULTIMODAL_REGISTRY

from vllm_ascend.attention.recurrent.kda import load_merged
from vllm_ascend.checkpoints import Weights, set_defaults
from vllm_ascend.checkpoints.description import ROTATED_NORM
from vllm_ascend.models.deepseek import V3_ROUTING
from vllm_ascend.models.encoder_warm_up import WarmsEncoder
from vllm_ascend.models.glm5_next.attention import GlmKda, GlmSparseAttention
from vllm_ascend.models.glm5_next.vision import DummyImages, ImageInfo
from vllm_ascend.models.sharded_logits import ShardedLogits
from vllm_ascend.ops import hyper_connections  # noqa: F401

# transformers takes these for granted and so may not save them.
IMPLIED_SETTINGS = V3_ROUTING | {"mhc": True, "mla_use_nope": True, "moe_router_dtype": "float32"}
# ModelSlim saves the names that transformers' modules have, and not those of the release.
MODELSLIM_NAMES = WeightsMapper(
    orig_to_new_substr={".forget_gate.": ".", ".attn_hc.": ".hc_attn_", ".ffn_hc.": ".hc_ffn_"},
    orig_to_new_prefix={ROTATED_NORM: None},  # Only the MTP layer reads it.
)


class GlmDecoder(upstream.Glm5NextModel):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        # vLLM's layers would have TileLang's hyper-connections compiled at warm-up.
        vllm_config = copy.copy(vllm_config)
        vllm_config.kernel_config = copy.copy(vllm_config.kernel_config)
        vllm_config.kernel_config.enable_jit_warmup = False
        super().__init__(vllm_config=vllm_config, prefix=prefix)

    @override
    def load_weights(self, weights: Weights) -> set[str]:
        loaded: set[str] = set()
        return super().load_weights(load_merged(self, weights, loaded)) | loaded


def no_specialized_decode(vllm_config: VllmConfig) -> None:
    """vLLM's is for NVIDIA's cards, and it would take our FP8 configuration for its own."""


# vLLM's model names these, and has no hook for them.
vars(upstream).update(
    Glm5NextLinearAttention=GlmKda,
    Glm5NextMLAAttention=GlmSparseAttention,
    Glm5NextModel=GlmDecoder,
    specialized_decode_config=no_specialized_decode,
)


@MULTIMODAL_REGISTRY.register_processor(
    Glm4vMultiModalProcessor, info=ImageInfo, dummy_inputs=DummyImages
)
class AscendGlm5Next(WarmsEncoder, upstream.Glm5NextForConditionalGeneration):
    hf_to_vllm_mapper = (
        upstream.Glm5NextForConditionalGeneration.hf_to_vllm_mapper | MODELSLIM_NAMES
    )

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        config = vllm_config.model_config.hf_text_config
        set_defaults(config, IMPLIED_SETTINGS)
        if "shared" in config.indexer_types:
            raise ValueError("vLLM's GLM-5.3-Flash cannot share an indexer. Correct indexer_types.")
        if vllm_config.parallel_config.pipeline_parallel_size > 1:
            raise ValueError(
                "vLLM's GLM-5.3-Flash has no pipeline stages. Remove --pipeline-parallel-size."
            )
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        self._keys_to_ignore_on_load_unexpected = [f"^{ROTATED_NORM}$"]

    @override
    def encode_one_token(self) -> None:
        weight, side = self.visual.patch_embed.proj.weight, self.visual.spatial_merge_size
        self.visual(weight.new_zeros(side**2, weight[0].numel()), [[1, side, side]])

    def compute_logits_local(self, hidden_states: Tensor) -> Tensor:
        return ShardedLogits.compute_logits_local(self.language_model, hidden_states)
