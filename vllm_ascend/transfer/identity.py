"""What decides the values in a KV cache. Two servers may exchange blocks only if they agree on it.

It leaves out names of folders, parallel sizes and limits, which two such servers may differ in.
"""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from vllm.config import ModelConfig, VllmConfig
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict
from vllm.transformers_utils.utils import parse_safetensors_file_metadata

from vllm_ascend.quantization import local_files

# Keys of config.json that say only how it was saved.
INCIDENTAL_KEYS = {"_name_or_path", "transformers_version", "torch_dtype", "dtype", "use_cache"}
DRAFT_TOKENS = "number of draft tokens"
SAMPLE_BYTES = 4096
# A large model has 100,000 such tensors, and each would be a read from a network's disk.
LATER_EXPERT = re.compile(r"\.experts\.[1-9]")


def describe(config: VllmConfig) -> dict[str, str]:
    """Each key can start a sentence after "The". Call it once the weights have been downloaded."""
    model = config.model_config
    cache = config.cache_config
    dtype = _name_of(model.dtype)
    facts = dict(_model_facts("model", model))
    facts["KV cache's dtype"] = dtype if cache.cache_dtype == "auto" else cache.cache_dtype
    if model.is_hybrid:
        facts["--mamba-cache-dtype"] = cache.mamba_cache_dtype
        facts["--mamba-ssm-cache-dtype"] = cache.mamba_ssm_cache_dtype
    rope = getattr(model.hf_text_config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":  # vLLM picks one of its two tables at start-up.
        is_long = model.max_model_len > rope["original_max_position_embeddings"]
        facts["LongRoPE table that --max-model-len picks"] = "long" if is_long else "short"
    if config.load_config.load_format == "dummy":
        facts["model's weights"] = "dummy"

    spec = config.speculative_config
    if spec is None or spec.method is None or spec.method.startswith("ngram"):
        facts["draft"] = "none"
        return facts
    facts["draft"] = spec.method
    if config.num_reprefillable_tokens:  # Each token has a module of MTP, with its own cache.
        facts[DRAFT_TOKENS] = str(spec.num_speculative_tokens)
    if spec.draft_model_config.model != model.model:
        facts.update(_model_facts("draft", spec.draft_model_config))
    return facts


def _name_of(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def _model_facts(role: str, model: ModelConfig) -> Iterator[tuple[str, str]]:
    yield f"{role}'s dtype", _name_of(model.dtype)
    yield f"{role}'s quantisation", model.quantization or "none"
    # The configuration in memory would not do: loading writes into it, by stage and by K.
    saved = get_hf_file_to_dict("config.json", model.hf_config_path or model.model, model.revision)
    settings = dict(_flatten(saved or {}))
    if isinstance(model.hf_overrides, Mapping):
        settings.update(_flatten(model.hf_overrides))
    for key, value in settings.items():
        yield f"{role}'s {key}", value
    files = local_files(model)
    yield f"{role}'s weights", _digest(files) if files else model.model_weights or model.model


def _flatten(settings: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{key}.")
        elif key not in INCIDENTAL_KEYS:
            yield f"{prefix}{key}", json.dumps(value, sort_keys=True, default=str)


def _digest(files: list[Path]) -> str:
    """Of the middle of each tensor, which tells a fine-tune from its base in any set of files."""
    samples = {}
    for path in files:
        headers = parse_safetensors_file_metadata(path)
        headers.pop("__metadata__", None)
        with path.open("rb", buffering=0) as file:
            data_start = 8 + int.from_bytes(file.read(8), "little")
            for name, header in headers.items():
                if LATER_EXPERT.search(name):
                    continue
                start, end = header["data_offsets"]
                size = min(SAMPLE_BYTES, end - start)
                file.seek(data_start + (start + end - size) // 2)
                samples[name] = file.read(size)
    digest = hashlib.sha256()
    for name in sorted(samples):
        digest.update(name.encode() + samples[name])
    return digest.hexdigest()[:16]
