"""Sets drafts up, and names our proposers without importing them: the API server reads these."""

import torch
from typing_extensions import override
from vllm.config import SpeculativeConfig
from vllm.logger import init_logger
from vllm.v1.worker.gpu.spec_decode.dflash.config import DFlashSpeculatorConfig
from vllm.v1.worker.gpu.spec_decode.dflash2.config import DFlash2SpeculatorConfig
from vllm.v1.worker.gpu.spec_decode.dspark.config import DSparkSpeculatorConfig
from vllm.v1.worker.gpu.spec_decode.eagle.config import Eagle3SpeculatorConfig
from vllm.v1.worker.gpu.spec_decode.mtp.config import MTPSpeculatorConfig
from vllm.v1.worker.gpu.spec_decode.speculator_config import DraftModelSpeculatorConfig

from vllm_ascend.attention.kinds import max_draft_tokens

logger = init_logger(f"vllm.{__name__}")


def trained_block_advice(spec: SpeculativeConfig) -> str | None:
    """Every row of a block sees the others, so a longer one spoils even the first drafts."""
    if spec.method not in ("dflash", "dspark"):
        return None
    config = spec.draft_model_config.hf_config
    trained_tokens = getattr(config, "trained_tokens", None)
    if trained_tokens is None or spec.num_speculative_tokens <= trained_tokens:
        return None
    return (
        f"The draft was trained on blocks of {config.saved['block_size']}, which give "
        f"{trained_tokens} draft tokens. At {spec.num_speculative_tokens} it may have fewer "
        f"accepted. Set num_speculative_tokens to {trained_tokens}."
    )


class AscendDraftConfig(DraftModelSpeculatorConfig):
    @classmethod
    @override
    def adapt_draft_model_config(cls, spec: SpeculativeConfig) -> None:
        draft = spec.draft_model_config
        if draft.dtype == torch.float16 and draft.hf_config.dtype == torch.bfloat16:
            logger.info_once("The draft stays in bfloat16: in float16 it could overflow.")
            draft.dtype = torch.bfloat16
        # vLLM's layers split over the target's ranks whatever this says, and DSpark's then fail.
        target_tp_size = spec.target_parallel_config.tensor_parallel_size
        if spec.draft_tensor_parallel_size == 1 and target_tp_size > 1:
            logger.warning_once("The draft is split over all tensor-parallel ranks, not one.")
            spec.draft_tensor_parallel_size = None
        super().adapt_draft_model_config(spec)

    @classmethod
    @override
    def resolve_num_speculative_tokens(cls, spec: SpeculativeConfig) -> None:
        if spec.num_speculative_tokens is None:
            num_tokens = spec.draft_model_config.hf_config.trained_tokens
            max_tokens = max_draft_tokens(spec.target_model_config)
            if num_tokens and max_tokens:
                num_tokens = min(num_tokens, max_tokens)
            spec.num_speculative_tokens = num_tokens
        elif advice := trained_block_advice(spec):
            logger.warning_once("%s", advice)


class AscendDFlashConfig(AscendDraftConfig, DFlashSpeculatorConfig):
    speculator_class = "vllm_ascend.spec_decode.proposers.AscendDFlashProposer"


class AscendDFlash2Config(AscendDraftConfig, DFlash2SpeculatorConfig):
    speculator_class = "vllm_ascend.spec_decode.proposers.AscendDFlash2Proposer"


class AscendDSparkConfig(AscendDraftConfig, DSparkSpeculatorConfig):
    speculator_class = "vllm_ascend.spec_decode.proposers.AscendDSparkProposer"


class AscendEagle3Config(AscendDraftConfig, Eagle3SpeculatorConfig):
    speculator_class = "vllm_ascend.spec_decode.proposers.AscendEagle3Proposer"


class AscendMtpConfig(MTPSpeculatorConfig):
    speculator_class = "vllm_ascend.spec_decode.proposers.AscendMtpProposer"

    @classmethod
    @override
    def adapt_draft_model_config(cls, spec: SpeculativeConfig) -> None:
        """vLLM would divide by the number of MTP layers, and compare a K that is not set yet."""
        draft = spec.draft_model_config
        if getattr(draft.hf_config, "n_predict", None) == 0:
            raise ValueError(f"The model {draft.model} has no MTP layer. Use another method.")
        spec.num_speculative_tokens = spec.num_speculative_tokens or 1
        super().adapt_draft_model_config(spec)
