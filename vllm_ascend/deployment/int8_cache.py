"""Which deployments get an int8 KV cache, and what they are told about it."""

from collections.abc import Iterator

from vllm.config import VllmConfig

from vllm_ascend.attention.cache_dtype import INT8
from vllm_ascend.attention.kinds import kinds_of
from vllm_ascend.checkpoints import description
from vllm_ascend.deployment import migration

FLAG = f"--kv-cache-dtype {INT8}"


def is_wanted(config: VllmConfig) -> bool:
    return config.cache_config.cache_dtype == INT8 or bool(_official_keys(config))


def is_possible(config: VllmConfig) -> bool:
    model = config.model_config
    return model.use_mla and any(kind.has_int8_cache for kind in kinds_of(model))


def _official_keys(config: VllmConfig) -> list[str]:
    """As in the official plugin, they do nothing for a model that has no such cache."""
    assert isinstance(config.additional_config, dict)
    keys = migration.int8_cache_keys(config.additional_config)
    applies = keys and config.cache_config.cache_dtype == "auto" and is_possible(config)
    return keys if applies else []


def adopt_official_key(config: VllmConfig) -> None:
    if keys := _official_keys(config):
        settings = config.additional_config
        assert isinstance(settings, dict)
        config.cache_config.cache_dtype = INT8
        # Left in, they would apply again to the copy in which a draft has its own cache dtype.
        config.additional_config = {key: settings[key] for key in settings if key not in keys}


def causes(config: VllmConfig) -> Iterator[str]:
    if is_wanted(config) and not is_possible(config):
        yield (
            f"On Ascend, {FLAG} is only for sparse latent attention, as DeepSeek-V3.2 and GLM-5 "
            f"have. Remove it: {config.model_config.model} keeps its KV cache in 16 bits."
        )
    spec = config.speculative_config
    if spec is not None and spec.kv_cache_dtype == INT8:
        follows_target = spec.method == "mtp" and is_wanted(config)
        if not follows_target:
            yield (
                f"On Ascend, a draft's KV cache is {INT8} only for MTP, where it follows {FLAG}. "
                "Remove --speculative-config.kv_cache_dtype."
            )


def notes(config: VllmConfig) -> Iterator[str]:
    model = config.model_config
    dtype = str(model.dtype).removeprefix("torch.")
    if is_wanted(config):
        yield f"The KV cache holds latents in {INT8}. The indexers' keys stay in {dtype}."
        spec = config.speculative_config
        if spec is not None and spec.uses_target_hidden_states and spec.method != "mtp":
            yield "The draft has ordinary attention, so its own KV cache is not quantised."
    elif description.allows_int8_attention(described := description.of(model)):
        yield f"{model.model} allows an int8 KV cache, but it stays in {dtype}, at twice the size."
    elif described.get("indexer_quant_type"):
        advice = f" {FLAG} shrinks the rest of the cache." if is_possible(config) else ""
        yield f"{model.model} allows quantised indexer keys, but they stay in {dtype}.{advice}"
