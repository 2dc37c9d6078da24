"""The MTP drafts: vLLM's, which load their layer from the target's own checkpoint."""

import torch
from vllm.config import VllmConfig
from vllm.model_executor.models.glm4_moe_mtp import Glm4MoeMTP
from vllm.model_executor.models.qwen3_5_mtp import Qwen3_5MoeMTP, Qwen3_5MTP
from vllm.model_executor.models.qwen3_next_mtp import Qwen3NextMTP

from vllm_ascend.spec_decode.configs import AscendMtpConfig


class AscendMtp(torch.nn.Module):
    """Goes before one of vLLM's MTP models."""

    speculator_config_class = AscendMtpConfig
    draft_id_to_target_id = None  # It scores the whole vocabulary.

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        # Its tensors are under "mtp.", or follow the last layer. The others are the target's.
        layer = vllm_config.model_config.get_total_num_hidden_layers()
        self._keys_to_ignore_on_load_unexpected = [rf"^(?!mtp\.|.*\blayers\.{layer}\.)"]


class AscendQwen3_5Mtp(AscendMtp, Qwen3_5MTP):
    pass


class AscendQwen3_5MoeMtp(AscendMtp, Qwen3_5MoeMTP):
    pass


class AscendQwen3NextMtp(AscendMtp, Qwen3NextMTP):
    pass


class AscendGlm4MoeMtp(AscendMtp, Glm4MoeMTP):
    pass
