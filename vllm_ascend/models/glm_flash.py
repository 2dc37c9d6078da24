"""GLM-4.7-Flash."""

from vllm.config import VllmConfig
from vllm.model_executor.models import glm4_moe
from vllm.model_executor.models.glm4_moe_lite import Glm4MoeLiteForCausalLM

from vllm_ascend.ops.moe.balance_weights import balanced_moe


class AscendGlm4MoeLite(Glm4MoeLiteForCausalLM):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        glm4_moe.FusedMoEFactory = balanced_moe  # type: ignore[assignment]
        super().__init__(vllm_config=vllm_config, prefix=prefix)
