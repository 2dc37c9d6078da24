"""W8A8: int8 weights and activations, from ModelSlim's checkpoints or compressed-tensors'."""

import os
from collections.abc import Iterator
from pathlib import Path

from vllm import envs
from vllm.config import LoadConfig, ModelConfig, VllmConfig
from vllm.transformers_utils.repo_utils import try_get_local_file

from vllm_ascend.checkpoints import description, mindie, tensors

METHODS = (description.METHOD, "compressed-tensors")
FP8_RELEASES = {  # As DeepSeek, Kimi-K2 and MiniMax publish theirs.
    "fp8": "uses the quantization fp8, and A2 and A3 have no FP8",
    "deepseek_v4_fp8": "is DeepSeek-V4's FP8 and MXFP4 release, and A2 and A3 have neither format",
}


def register() -> None:
    from vllm_ascend.quantization import compressed_tensors, modelslim  # noqa: F401

    mindie.register()


def detect(config: VllmConfig) -> None:
    """ModelSlim leaves no mark in config.json, and some savers keep the FP8 original's."""
    target, spec = config.model_config, config.speculative_config
    for model in filter(None, (target, spec and spec.draft_model_config)):
        is_unmarked = not model.quantization or model.quantization in FP8_RELEASES
        if is_unmarked and description.file_of(model.model, model.revision):
            model.quantization = description.METHOD
            if model is target:
                config.quant_config = config.get_quantization_config(model, config.load_config)
    # A direct reload writes into the weights in place, and these have been laid out anew.
    if target.quantization and envs.VLLM_RELOAD_MODE == "auto":
        os.environ["VLLM_RELOAD_MODE"] = "layerwise"


def causes(model: ModelConfig, subject: str) -> Iterator[str]:
    """Why a model's quantisation cannot be served, in a sentence each."""
    subject, found, wrong = f"{subject} {model.model}", [], set()
    if model.quantization == description.METHOD:
        described = description.read(model)
        if not (found := list(description.unsupported(described))):
            local = try_get_local_file(model.model, "config.json", model.revision)
            files = sorted(local.parent.glob("*.safetensors")) if isinstance(local, Path) else []
            tensors.check_files(map(str, files))
            whole = bool(files) and Path(model.model).is_dir()  # A hub's cache may hold some.
            wrong = set(description.disagreements(described, files, whole))
    elif model.quantization in METHODS:
        found = list(VllmConfig.get_quantization_config(model, LoadConfig()).unsupported())
    elif model.quantization in FP8_RELEASES:
        yield (
            f"{subject} {FP8_RELEASES[model.quantization]}. Use its W8A8 conversion by ModelSlim "
            "(`msmodelslim quant --quant_type w8a8`)."
        )
    elif model.quantization:
        found = [f"the quantization {model.quantization}"]
    if found:
        yield (
            f"{subject} uses {', '.join(dict.fromkeys(found))}, which is not supported on Ascend. "
            "Use a W8A8 checkpoint of ModelSlim or compressed-tensors, or an unquantised one."
        )
    if model.quantization and envs.VLLM_RELOAD_MODE == "direct":
        yield f"{subject} is quantised, and so reloads only layer by layer. Unset VLLM_RELOAD_MODE."
    if wrong:
        yield f"{subject} disagrees with its ModelSlim description: {tensors.listed(wrong)}."
