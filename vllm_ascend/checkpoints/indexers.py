"""Which layers of a sparse model repeat the choice of an earlier layer's indexer.

transformers follows `indexer_types`, and derives it from a pattern or a frequency if it is absent.
vLLM's model reads only those two, and the pattern only as letters.
"""

from vllm.config import ModelConfig

SCHEDULE_KEYS = ("index_topk_pattern", "index_topk_freq", "index_skip_topk_offset")
IS_SHARED = {"F": False, "S": True, "full": False, "shared": True}


def sharing_layers(model: ModelConfig) -> set[int]:
    config = model.hf_text_config
    overrides = model.hf_overrides
    layers = _listed(model, "indexer_types")
    is_overridden = isinstance(overrides, dict) and any(key in overrides for key in SCHEDULE_KEYS)
    # An override can only add to the listed layers, since no indexer is saved for those.
    if (is_overridden or not layers) and getattr(config, "use_index_cache", True):
        layers |= _scheduled(model)
    if 0 in layers:
        raise ValueError(
            f"The first layer of {model.model} is set to share an indexer, but none precedes it. "
            f"Correct indexer_types, or {', '.join(SCHEDULE_KEYS)}."
        )
    return layers


def _scheduled(model: ModelConfig) -> set[int]:
    config = model.hf_text_config
    if getattr(config, "index_topk_pattern", None) is not None:
        return _listed(model, "index_topk_pattern")
    frequency = getattr(config, "index_topk_freq", 1)
    if not isinstance(frequency, int) or frequency < 1:
        raise ValueError(f"index_topk_freq is {frequency!r}. Make it a whole number of at least 1.")
    start = getattr(config, "index_skip_topk_offset", 2) - 1
    layers = range(config.num_hidden_layers)
    return {layer for layer in layers if layer > start and (layer - start) % frequency != 0}


def _listed(model: ModelConfig, key: str) -> set[int]:
    config = model.hf_text_config
    kinds = (getattr(config, key, None) or ())[: config.num_hidden_layers]
    if unknown := [kind for kind in kinds if kind not in IS_SHARED]:
        raise ValueError(f"{key} holds {unknown[0]!r}. Use one of {', '.join(IS_SHARED)}.")
    return {layer for layer, kind in enumerate(kinds) if IS_SHARED[kind]}
