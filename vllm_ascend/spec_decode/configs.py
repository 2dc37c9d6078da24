"""Sets drafts up, and names our proposers without importing them: the API server reads these."""

import copy
from typing import ClassVar

import torch
from typing_extensions import override
from vllm.config import SpeculativeConfig
from vllm.logger import init_logger
from vllm.v1.worker.gpu.spec_decode.dflash.config import DFlashSpeculatorConfig
from vllm.v1.worker.gpu.spec_decode.dflash2.config import DFlash2SpeculatorConfig
from vllm.v1.worker.gpu.spec_decode.dspark.config import DSparkSpeculatorConfig
from vllm.v1.worker.gpu.spec_decode.eagle.config import (
    Eagle3SpeculatorConfig,
    EagleSpeculatorConfig,
)
from vllm.v1.worker.gpu.spec_decode.mtp.config import MTPSpeculatorConfig
from vllm.v1.worker.gpu.spec_decode.multi_module_mtp.config import MultiModuleMTPSpeculatorConfig
from vllm.v1.worker.gpu.spec_decode.speculator_config import DraftModelSpeculatorConfig

from vllm_ascend.attention.kinds import max_draft_tokens
from vllm_ascend.spec_decode import options

logger = init_logger(f"vllm.{__name__}")

OUR_OPTIONS = {"speculator_options"}


def trained_block_advice(spec: SpeculativeConfig) -> str | None:
    """Every row of a block sees the others, so a longer one spoils even the first drafts."""
    if spec.method not in ("dflash", "dspark"):
        return None
    config = spec.draft_model_config.hf_config
    trained_tokens = getattr(config, "trained_tokens", None)
    num_tokens = options.model_draft_tokens(spec)
    if trained_tokens is None or num_tokens <= trained_tokens:
        return None
    return (
        f"The draft was trained on blocks of {config.saved['block_size']}, which give "
        f"{trained_tokens} draft tokens. At {num_tokens} it may have fewer "
        f"accepted. Set {options.setting_of_drafts(spec)} to {trained_tokens}."
    )


class AllowsLookup(DraftModelSpeculatorConfig):
    """A mixin that goes before vLLM's configuration of a method."""

    proposer_name: ClassVar[str]

    def __init__(self, spec_config: SpeculativeConfig) -> None:
        super().__init__(spec_config)
        prefix = "lookup.Lookup" if options.uses_lookup(spec_config) else "proposers.Ascend"
        # vLLM declares this for the class, but reads it from an instance.
        self.speculator_class = f"{__package__}.{prefix}{self.proposer_name}"  # type: ignore[misc]


class AscendDraftConfig(AllowsLookup):
    @classmethod
    @override
    def adapt_draft_model_config(cls, spec: SpeculativeConfig) -> None:
        options.check_options(spec)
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
            if draft_tokens := options.given_draft_tokens(spec):
                num_tokens = max(num_tokens or 0, draft_tokens)
            spec.num_speculative_tokens = num_tokens
        if spec.num_speculative_tokens and (advice := trained_block_advice(spec)):
            logger.warning_once("%s", advice)


class AscendBlockConfig(AscendDraftConfig, DFlashSpeculatorConfig):
    @property
    @override
    def num_query_tokens(self) -> int:
        return super().num_query_tokens - options.lookup_only_tokens(self.spec_config)


class AscendPassesConfig(EagleSpeculatorConfig):
    @property
    @override
    def num_lookahead_tokens(self) -> int:
        return options.model_draft_tokens(self.spec_config)


class AscendDFlashConfig(AscendBlockConfig):
    proposer_name = "DFlashProposer"
    supported_options = DFlashSpeculatorConfig.supported_options | OUR_OPTIONS


class AscendDFlash2Config(AscendBlockConfig, DFlash2SpeculatorConfig):
    proposer_name = "DFlash2Proposer"
    supported_options = DFlash2SpeculatorConfig.supported_options | OUR_OPTIONS


class AscendDSparkConfig(AscendBlockConfig, DSparkSpeculatorConfig):
    proposer_name = "DSparkProposer"
    supported_options = DSparkSpeculatorConfig.supported_options | OUR_OPTIONS


class AscendEagle3Config(AscendDraftConfig, AscendPassesConfig, Eagle3SpeculatorConfig):
    proposer_name = "Eagle3Proposer"
    supported_options = Eagle3SpeculatorConfig.supported_options | OUR_OPTIONS


class AscendMtpConfig(AllowsLookup, AscendPassesConfig, MTPSpeculatorConfig):
    proposer_name = "MtpProposer"
    supported_options = MTPSpeculatorConfig.supported_options | OUR_OPTIONS

    def __new__(cls, spec_config: SpeculativeConfig) -> "AscendMtpConfig":
        """vLLM does not specialise a class that a model declares, so its first module would run
        in every pass."""
        if options.uses_several_modules(spec_config):
            return super().__new__(AscendMultiModuleMtpConfig)
        return super().__new__(cls)

    @classmethod
    @override
    def adapt_draft_model_config(cls, spec: SpeculativeConfig) -> None:
        """vLLM would divide by the number of MTP layers, and compare a K that is not set yet."""
        options.check_options(spec)
        draft = spec.draft_model_config
        if getattr(draft.hf_config, "n_predict", None) == 0:
            raise ValueError(f"The model {draft.model} has no MTP layer. Use another method.")
        if spec.num_speculative_tokens is None:
            default = 1 if options.uses_lookup(spec) else spec.num_mtp_modules()
            spec.num_speculative_tokens = options.given_draft_tokens(spec) or default
        # A draft that is made of the text's configuration alone still reads the release's files.
        quantization = getattr(spec.target_model_config.hf_config, "quantization_config", None)
        if quantization and not draft.model_arch_config.quantization_config:
            draft.hf_config.quantization_config = copy.deepcopy(quantization)
            spec.update_arch_()
        super().adapt_draft_model_config(options.as_the_model_drafts(spec))

    @classmethod
    @override
    def resolve_num_speculative_tokens(cls, spec: SpeculativeConfig) -> None:
        """K is set by now, so vLLM only checks the passes against the MTP layers."""
        num_modules = spec.num_mtp_modules()
        if options.uses_several_modules(spec) and options.model_draft_tokens(spec) > num_modules:
            # vLLM would run a module twice, over the one cache that it has.
            raise ValueError(
                f"The model {spec.draft_model_config.model} has {num_modules} MTP modules, and "
                f"each drafts one token. Set {options.setting_of_drafts(spec)} to at most "
                f"{num_modules}."
            )
        super().resolve_num_speculative_tokens(options.as_the_model_drafts(spec))


class AscendMultiModuleMtpConfig(AscendMtpConfig, MultiModuleMTPSpeculatorConfig):
    proposer_name = "MultiModuleMtpProposer"
