"""ModelSlim's description of a checkpoint: the type of each tensor, beside a few settings."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig
from vllm.config import ModelConfig
from vllm.transformers_utils.repo_utils import file_or_path_exists, get_hf_file_to_dict
from vllm.transformers_utils.utils import parse_safetensors_file_metadata

from vllm_ascend.checkpoints import Weights
from vllm_ascend.checkpoints.schemes import MODELSLIM, SCHEMES, Scheme

FILE = "quant_model_description.json"
# ModelSlim's older savers, and the one for MindIE, put the model's type into the file's name.
NAMED_TYPES = (
    "w8a8",
    "w8a8_dynamic",
    "w8a8_mix",
    "w8a8s",
    "w8a8sc",
    "w8a16",
    "w4a8_dynamic",
    "w4a16",
)
FILES = (FILE, *(f"quant_model_description_{kind}.json" for kind in NAMED_TYPES))
ROTATED_NORM = "rot.weight"  # Qᵀ diag(w) Q for the final norm's weight w. Only GLM-5 has it.

TYPES = SCHEMES[MODELSLIM]
# What the header of a safetensors file calls the dtypes in which quantised weights are saved.
HEADER_DTYPES = {torch.int8: "I8", torch.uint8: "U8", torch.int32: "I32"}
QUANTISED_DTYPES = {HEADER_DTYPES[scheme.weight_dtype] for scheme in TYPES.values()}
# The settings that ask for something that is not served.
SETTINGS = {
    "group_size": "per-group weights",
    "kv_cache_type": "a quantised KV cache with saved scales (take the conversion without c8)",
    "reduce_quant_type": "quantised communication",
}
# A c8 recipe may mark an indexer for int8 keys, and save a rotation for its queries and keys. Ours
# keep 16-bit keys, and the rotation cancels in their scores.
INDEXER_EXTRAS = (".indexer.quant_type", ".indexer.q_rot", ".indexer.k_rot")
# Qwen4's also marks each attention layer, and saves scales for its values. The weights do not
# depend on those: the official plugin too runs such a layer in 16 bits, if it is told to skip it.
ATTENTION_MARK = ".self_attn.quant_type"
INT8_ATTENTION = "QK_INT8_DYNAMIC_V_INT8"
CACHE_EXTRAS = (
    *INDEXER_EXTRAS,
    ATTENTION_MARK,
    *(f".self_attn.fa_{head}.{part}" for head in "qkv" for part in ("scale", "offset")),
)
# A shard of an int8 n-gram table is marked so, and its weight is not described.
NGRAM_SHARD = re.compile(r"\.ngram_embedding\.shard_\d+\.(quant_type|weight|scale)$")
INT8_NGRAMS = "INT8_SYM"
EXPERT = re.compile(r"(?<=\.experts\.)\d+(?=\.)")


def file_of(path: str, revision: str | None) -> str | None:
    return next((file for file in FILES if file_or_path_exists(path, file, revision)), None)


def is_description(quantization_config: dict[str, Any]) -> bool:
    """The oldest conversions have theirs in config.json. Some weight is always left as it was."""
    return any(kind == "FLOAT" for kind in _types(quantization_config).values())


def find(path: str, revision: str | None, hf_config: PreTrainedConfig) -> dict[str, Any]:
    if file := file_of(path, revision):
        try:
            found = get_hf_file_to_dict(file, path, revision)
        except json.JSONDecodeError as error:
            raise ValueError(f"{path}'s {file} is damaged ({error}). Fetch it again.") from None
        if isinstance(found, dict):
            return found
    for config in (hf_config, hf_config.get_text_config()):
        found = getattr(config, "quantization_config", None) or {}
        if is_description(found):
            return found
    raise ValueError(
        f"{path} has no {FILE} that ModelSlim wrote. Fetch it, or if the model is not "
        f'ModelSlim\'s, drop "{MODELSLIM}" from --quantization and from its config.json.'
    )


def read(model: ModelConfig) -> dict[str, Any]:
    return find(model.model, model.revision, model.hf_config)


def of(model: ModelConfig) -> dict[str, Any]:
    """Empty for a checkpoint that is not ModelSlim's."""
    return read(model) if model.quantization == MODELSLIM else {}


def has_int8_ngrams(description: dict[str, Any]) -> bool:
    return any(_marks_int8_ngrams(name, kind) for name, kind in description.items())


def allows_int8_attention(description: dict[str, Any]) -> bool:
    marks = (str(kind) for name, kind in description.items() if name.endswith(ATTENTION_MARK))
    return any(mark.startswith(INT8_ATTENTION) for mark in marks)


def _marks_int8_ngrams(name: str, kind: object) -> bool:
    return kind == INT8_NGRAMS and NGRAM_SHARD.search(name) is not None


def _types(description: dict[str, Any]) -> dict[str, str]:
    return {
        name: str(kind)
        for name, kind in description.items()
        if "." in name and not name.endswith(CACHE_EXTRAS) and not _marks_int8_ngrams(name, kind)
    }


def unsupported(description: dict[str, Any]) -> Iterator[str]:
    types = _types(description)
    for kind in sorted(set(types.values()) - {"FLOAT", *TYPES}):
        yield f"the type {kind}"
    yield from (what for key, what in SETTINGS.items() if description.get(key))
    if description.get("fa_quant_type") and not allows_int8_attention(description):
        yield "quantised attention with saved scales (take the conversion without c8)"
    if (description.get("metadata") or {}).get("quarot"):
        yield "online rotations"
    if any(name.endswith(".div.mul_scale") for name in types):
        yield "online smoothing"
    experts = {name: kind for name, kind in types.items() if EXPERT.search(name)}
    of_linears = {kind for name, kind in types.items() if name not in experts}
    for kind in sorted(TYPES.keys() & types.values()):
        scheme = TYPES[kind]
        if kind in of_linears and not scheme.linear_method:
            yield f"{kind} outside its routed experts"
        if scheme.version and description.get("version") != scheme.version:
            yield f"{kind} in another packing than that of ModelSlim's version {scheme.version}"
    linear_only = sorted(k for k in set(experts.values()) if k in TYPES and not TYPES[k].moe_method)
    for kind in linear_only:
        if TYPES[kind].is_static:
            yield f"static experts ({kind}, not {kind}_DYNAMIC)"
        else:
            yield f"experts of the type {kind}"
    is_mixed = any(kind != types.get(EXPERT.sub("0", name)) for name, kind in experts.items())
    if is_mixed and not linear_only:
        yield "experts of several types in one layer"


def disagreements(
    description: dict[str, Any], files: list[Path], has_all_files: bool
) -> Iterator[str]:
    """Where a description disagrees with itself, or with the headers of the files at hand."""
    types = _types(description)
    headers: dict[str, Any] = {}
    for file in files:
        headers |= parse_safetensors_file_metadata(file)
    for name, kind in types.items():
        layer, _, last = name.rpartition(".")
        if kind not in TYPES or last != "weight" or layer.endswith(".module"):
            continue
        for needed in (f"{layer}.{part}" for part in TYPES[kind].tensors):
            if types.get(needed) != kind:
                yield f"{name} is {kind}, but {needed} is not"
            elif has_all_files and needed not in headers:
                yield f"the files lack {needed}"
    if has_int8_ngrams(description):
        headers = {name: header for name, header in headers.items() if not NGRAM_SHARD.search(name)}
    for name, header in headers.items():
        kind = types.get(name, "not described")
        scheme = TYPES.get(kind)
        shape = header.get("shape", [])
        layer, _, last = name.rpartition(".")
        if last == "weight" and ".module." not in name:
            if not _holds_weight(scheme, header["dtype"]):
                yield f"{name} is {kind}, but holds {header['dtype']}"
        elif last == "weight_scale" and _needs_scale_by_channel(scheme) and shape[1:] != [1]:
            yield f"{name} is by channel, but has the shape {shape}"
        elif last == "weight_scale" and scheme and f"{layer}.weight" in headers:
            num_rows = headers[f"{layer}.weight"]["shape"][0]
            if num_rows * scheme.outputs_per_element != shape[0]:
                yield f"{layer}.weight is {kind}, but has {num_rows} rows for {shape[0]} channels"


def _holds_weight(scheme: Scheme | None, header_dtype: str) -> bool:
    if scheme is None:
        return header_dtype not in QUANTISED_DTYPES
    return header_dtype == HEADER_DTYPES[scheme.weight_dtype]


def _needs_scale_by_channel(scheme: Scheme | None) -> bool:
    return scheme is None or ("weight_scale" in scheme.tensors and "channel" in scheme.strategies)


def needed_tensors(weights: Weights, model: ModelConfig) -> Weights:
    """Leaves out what a quantised checkpoint has to spare, and puts the rest into one form."""
    types = of(model)
    for name, tensor in weights:
        layer, _, last = name.rpartition(".")
        kind = types.get(f"{layer}.weight", "")
        scheme = TYPES.get(kind)
        is_matrix = last == "weight" and tensor.ndim > 1
        if last in ("weight_offset", "weight_zero_point"):
            if tensor.any():
                raise ValueError(f"{name} is not zero. Asymmetric weights are not supported.")
        elif scheme and is_matrix and tensor.dtype != scheme.weight_dtype:
            raise ValueError(f"{name} is described as {kind}, but holds {tensor.dtype}.")
        elif scheme and last not in ("weight", "bias", *scheme.tensors):
            continue  # It serves another way of computing the layer.
        elif last == "weight_shape":
            continue  # compressed-tensors notes the shape of what it has packed.
        elif name.endswith(CACHE_EXTRAS):
            continue
        elif kind and layer.endswith(".module"):
            continue  # Older releases save a smoothed norm twice.
        elif last in ("input_scale", "input_zero_point") and EXPERT.search(name):
            continue  # Experts scale their inputs by row, which needs no calibration.
        elif last == "deq_scale" and tensor.dtype == torch.int64:
            yield name, tensor.int().view(torch.float32)  # For fp16 it holds the bits of an fp32.
        else:
            yield name, tensor
