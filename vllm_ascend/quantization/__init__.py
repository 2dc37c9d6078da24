"""Quantised checkpoints. checkpoints/schemes.py lists the formats."""

import os
from collections.abc import Iterator
from pathlib import Path

from vllm import envs
from vllm.config import LoadConfig, ModelConfig, VllmConfig
from vllm.transformers_utils.repo_utils import try_get_local_file

from vllm_ascend.checkpoints import description, mindie, tensors
from vllm_ascend.checkpoints.releases import of as release_of
from vllm_ascend.checkpoints.schemes import COMPRESSED_TENSORS, DEEPSEEK_V4, FP8, MODELSLIM, SCHEMES

METHODS = tuple(SCHEMES)


def register() -> None:
    from vllm_ascend.quantization import compressed_tensors, modelslim, releases  # noqa: F401

    mindie.register()


def detect(config: VllmConfig) -> None:
    """ModelSlim leaves no mark in config.json, and some savers keep an FP8 or FP4 original's."""
    target = config.model_config
    models = [target]
    if config.speculative_config and config.speculative_config.draft_model_config:
        models.append(config.speculative_config.draft_model_config)
    for model in models:
        is_unmarked = not model.quantization or model.quantization in (FP8, DEEPSEEK_V4)
        if (is_unmarked or release_of(model)) and description.file_of(model.model, model.revision):
            model.quantization = MODELSLIM
            if model is target:
                config.quant_config = config.get_quantization_config(model, config.load_config)
    # A direct reload writes into the weights in place, and these have been laid out anew.
    if target.quantization and envs.VLLM_RELOAD_MODE == "auto":
        os.environ["VLLM_RELOAD_MODE"] = "layerwise"


def causes(model: ModelConfig, subject: str) -> Iterator[str]:
    """Why a model's quantisation cannot be served, in a sentence each."""
    subject = f"{subject} {model.model}"
    unsupported: list[str] = []
    disagreements: set[str] = set()
    if model.quantization == MODELSLIM:
        described = description.read(model)
        unsupported = list(description.unsupported(described))
        if not unsupported:
            files = local_files(model)
            tensors.check_files(map(str, files))
            # A hub's cache may hold only some of the files.
            has_all_files = bool(files) and Path(model.model).is_dir()
            disagreements = set(description.disagreements(described, files, has_all_files))
    elif model.quantization == COMPRESSED_TENSORS:
        from vllm_ascend.quantization.compressed_tensors import AscendCompressedConfig

        quant_config = VllmConfig.get_quantization_config(model, LoadConfig())
        assert isinstance(quant_config, AscendCompressedConfig)
        unsupported = list(quant_config.unsupported())
    elif model.quantization in METHODS and model.is_quantized:
        from vllm_ascend.quantization.releases import ReleaseConfig

        quant_config = VllmConfig.get_quantization_config(model, LoadConfig())
        assert isinstance(quant_config, ReleaseConfig)
        unsupported = list(quant_config.unsupported())
    elif model.quantization in METHODS:
        yield (
            f"{subject} was not saved with the quantization {model.quantization}, and A2 and A3 "
            "have no FP8 or FP4 to quantise it to. Remove --quantization."
        )
    elif model.quantization:
        unsupported = [f"the quantization {model.quantization}"]
    if unsupported:
        names = ", ".join(dict.fromkeys(unsupported))
        yield (
            f"{subject} uses {names}, which is not supported on Ascend. "
            "Use a W8A8 checkpoint of ModelSlim or compressed-tensors, one with ModelSlim's "
            "W4A8_DYNAMIC experts or compressed-tensors' W4A16 experts, a release in FP8, MXFP4 "
            "or NVFP4, or an unquantised one."
        )
    if model.quantization and envs.VLLM_RELOAD_MODE == "direct":
        yield f"{subject} is quantised, and so reloads only layer by layer. Unset VLLM_RELOAD_MODE."
    if disagreements:
        listed = tensors.listed(disagreements)
        yield f"{subject} disagrees with its ModelSlim description: {listed}."


def local_files(model: ModelConfig) -> list[Path]:
    config_file = try_get_local_file(model.model, "config.json", model.revision)
    if not isinstance(config_file, Path):
        return []
    return sorted(config_file.parent.glob("*.safetensors"))
