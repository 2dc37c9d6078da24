"""What becomes of the official plugin's settings. docs/migrating.md shows the same tables."""

import os
from collections.abc import Iterator
from fnmatch import fnmatchcase

# Keys of --additional-config, with dots between levels. Each asks for a missing feature.
REFUSED = {
    "eplb_config.*_path": "a saved placement of experts",
    "expert_map*_path": "a saved placement of experts",
    "enable_force_eplb": "synthetic routing",
    "rejection_sampler_config.enable_*": "its own rules of acceptance",
    "rl_config.enabled": "reinforcement-learning mode",
    "enable_sparse_sfa_turboquant": "a four-bit KV cache",
    "combine_quant_mode": "quantised collectives",
    "quantized_all_reduce_config.enable": "quantised collectives",
    "*_offload_config.enabled": "offloading",
    "dump_config*": "tensor dumps",
}
# These only tune, and a flag of vLLM's does their job.
REPLACED = {
    "eplb_config": "--enable-eplb",
    "enable_cpu_binding": "--numa-bind",
    "enable_reduce_sample": "--enable-batch-sharded-sampling",
    "dynamic_spec_config": "num_speculative_tokens_per_batch_size in --speculative-config",
    "torch_npu_profiler_with_stack": "torch_profiler_with_stack in --profiler-config",
}
# Until its flag replaced them, these asked for the int8 cache. The second is the older.
INT8_CACHE_KEYS = ("enable_sparse_sfa_c8", "enable_sparse_c8")
INDEXER_KEYS = ("enable_sparse_li_c8", "enable_sparse_li_c4")  # These quantise an indexer's keys.
# With `dynamic_eplb`, balancing.py turns these into vLLM's settings.
BALANCER_KEYS = (
    "eplb_config",
    "dynamic_eplb",
    "num_redundant_experts",
    "expert_heat_collection_interval",
    "algorithm_execution_interval",
)
VLLMS_OWN = "*_backend"  # Flags such as --gdn-prefill-backend put their values here.
OUR_VARIABLES = (
    "VLLM_ASCEND_SIM",
    "VLLM_ASCEND_REQUIRE_CARD",
    "VLLM_ASCEND_DRIVER_VERSION",
    "VLLM_ASCEND_DISABLE_MC2",
)


def causes(additional_config: dict[str, object]) -> Iterator[str]:
    for path in _switched_on(additional_config):
        for pattern, feature in REFUSED.items():
            if fnmatchcase(path, pattern):
                yield (
                    f"{path.partition('.')[0]!r} in --additional-config asks for {feature}, which "
                    "this plugin lacks. Remove it."
                )


def int8_cache_keys(additional_config: dict[str, object]) -> list[str]:
    return [path for path in _switched_on(additional_config) if path in INT8_CACHE_KEYS]


def balancer_settings(additional_config: dict[str, object]) -> dict[str, object] | None:
    """The keys beside a `dynamic_eplb` that is on. Older releases had them at the top."""
    for settings in (additional_config.get("eplb_config"), additional_config):
        if isinstance(settings, dict) and "dynamic_eplb" in _switched_on(settings):
            return settings
    return None


def notes(additional_config: dict[str, object]) -> Iterator[str]:
    """A line for each setting that does nothing here."""
    balances = balancer_settings(additional_config) is not None
    for key, value in additional_config.items():
        if balances and key in BALANCER_KEYS:
            continue
        if fnmatchcase(key, VLLMS_OWN):
            yield f"{key} is ignored on Ascend: it chooses among kernels of other devices."
        elif key in INDEXER_KEYS:
            yield (
                f"{key!r} in --additional-config is ignored: an indexer keeps its keys in the "
                "model's dtype."
            )
        else:
            is_replaced = key in REPLACED and any(_switched_on({key: value}))
            advice = f" Use {REPLACED[key]}." if is_replaced else ""
            yield f"{key!r} in --additional-config is not needed here, and does nothing.{advice}"
    for name in sorted(os.environ):
        if name.startswith("VLLM_ASCEND_") and not name.startswith(OUR_VARIABLES):
            yield f"{name} is not needed here, and does nothing."


def _switched_on(settings: dict[str, object], prefix: str = "") -> Iterator[str]:
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from _switched_on(value, f"{prefix}{key}.")
        elif value and str(value).lower() not in ("0", "false"):  # Users also write them as text.
            yield prefix + key
