"""What becomes of the official plugin's settings. docs/migrating.md shows the same tables."""

import os
from collections.abc import Iterator
from fnmatch import fnmatchcase

# Keys of --additional-config, with dots between levels. Each asks for a missing feature.
REFUSED = {
    "eplb_config.dynamic_eplb": "expert load balancing",
    "eplb_config.*_path": "expert load balancing",
    "dynamic_eplb": "expert load balancing",
    "expert_map_path": "expert load balancing",
    "enable_force_eplb": "expert load balancing",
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
    "enable_cpu_binding": "--numa-bind",
    "enable_reduce_sample": "--enable-batch-sharded-sampling",
    "dynamic_spec_config": "num_speculative_tokens_per_batch_size in --speculative-config",
    "torch_npu_profiler_with_stack": "torch_profiler_with_stack in --profiler-config",
}
# Until its flag replaced them, these asked for the int8 cache. The second is the older.
INT8_CACHE_KEYS = ("enable_sparse_sfa_c8", "enable_sparse_c8")
INDEXER_KEYS = ("enable_sparse_li_c8", "enable_sparse_li_c4")  # These quantise an indexer's keys.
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


def notes(additional_config: dict[str, object]) -> Iterator[str]:
    """A line for each setting that does nothing here."""
    for key, value in additional_config.items():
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
