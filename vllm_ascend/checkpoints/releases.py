"""What config.json says of a release in FP8 or FP4. The chips have neither."""

from dataclasses import dataclass
from typing import Any

from vllm.config import ModelConfig

from vllm_ascend.checkpoints.minifloats import BY_CHANNEL, BY_TENSOR, Block
from vllm_ascend.checkpoints.schemes import COMPRESSED_TENSORS, DEEPSEEK_V4, FP8, MODELOPT, MXFP8

# These ask for an FP8 or FP4 cache, which is as absent as the weights' formats.
CACHE_KEYS = ("kv_cache_scheme", "kv_cache_quant_algo")
MXFP8_BLOCK = (1, 32)
MODELOPT_BLOCKS: dict[str, Block] = {
    "FP8": BY_TENSOR,
    "FP8_PER_CHANNEL_PER_TOKEN": BY_CHANNEL,
    "FP8_PB_WO": (128, 128),
    "MXFP8": MXFP8_BLOCK,
}


@dataclass(frozen=True)
class Release:
    formats: tuple[str, ...]  # For the log.
    fp8_blocks: tuple[Block, ...]  # A matrix may have any of these. FP4's blocks are fixed.
    is_deepseek_v4: bool = False


def of(model: ModelConfig) -> Release | None:
    """None for a checkpoint that needs no conversion."""
    config = model.model_arch_config.quantization_config
    if not config:
        return None
    if model.quantization in (FP8, DEEPSEEK_V4):
        return _fp8_release(config, model)
    if model.quantization == MXFP8:  # MiniMax-M3.1's experts have a format of their own.
        formats = filter(None, ("MXFP8", config.get("moe_quant_algo")))
        return Release(tuple(formats), (MXFP8_BLOCK,))
    if model.quantization == MODELOPT:
        algorithms = modelopt_algorithms(config)
        return Release(
            formats=tuple(sorted({"NVFP4" if "FP4" in name else "FP8" for name in algorithms})),
            fp8_blocks=tuple(
                block for name, block in MODELOPT_BLOCKS.items() if name in algorithms
            ),
        )
    if model.quantization == COMPRESSED_TENSORS:
        return of_compressed_tensors(config)
    return None


def notice(release: Release, model: ModelConfig) -> str:
    dtype = str(model.dtype).removeprefix("torch.")
    outcome = f"routed experts to int8, and the rest to {dtype}" if model.is_moe else f"to {dtype}"
    return (
        f"Ascend has no {' or '.join(release.formats)}, so {model.model} is converted as it "
        f"loads: {outcome}. Nothing is written to disk."
    )


def _fp8_release(config: dict[str, Any], model: ModelConfig) -> Release:
    is_deepseek_v4 = model.quantization == DEEPSEEK_V4
    formats = ["FP8"]
    if is_deepseek_v4 and getattr(model.hf_config, "expert_dtype", None) == "fp4":
        formats.append(config.get("moe_quant_algo") or "MXFP4")
    rows, columns = config.get("weight_block_size") or BY_TENSOR
    return Release(tuple(formats), ((rows, columns),), is_deepseek_v4)


def of_compressed_tensors(config: dict[str, Any]) -> Release | None:
    formats = set()
    blocks = []
    for group in (config.get("config_groups") or {}).values():
        weights = group.get("weights") or {}
        if weights.get("type") != "float":
            continue
        if weights.get("num_bits") == 4:
            formats.add("MXFP4" if weights.get("strategy") == "group" else "NVFP4")
            continue
        formats.add("FP8")
        unblocked = BY_CHANNEL if weights.get("strategy") == "channel" else BY_TENSOR
        rows, columns = weights.get("block_structure") or unblocked
        blocks.append((rows, columns))
    return Release(tuple(sorted(formats)), tuple(blocks)) if formats else None


def modelopt_settings(config: dict[str, Any]) -> dict[str, Any]:
    """hf_quant_config.json nests them, and config.json does not."""
    return config.get("quantization", config)


def modelopt_algorithms(config: dict[str, Any]) -> set[str]:
    settings = modelopt_settings(config)
    layers = (settings.get("quantized_layers") or {}).values()
    return {str(layer.get("quant_algo")).upper() for layer in layers or [settings]}


def drop_cache_settings(config: dict[str, Any]) -> None:
    for key in CACHE_KEYS:
        config.pop(key, None)
        modelopt_settings(config).pop(key, None)
