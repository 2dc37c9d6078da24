"""Changes to vLLM and PyTorch where they have no seam, one file for each.

tests/ut/patches holds a test for each, which fails once it is unneeded or its target changes.
"""

import functools
import importlib

# These apply before vLLM imports Triton. The software NPU builds no launchers, and needs none.
ON_CARD = ("launcher_cxx20",)
# Any process may build a configuration or run the scheduler.
EVERYWHERE = (
    "adapter_files",
    "damaged_header",
    "environment_table",
    "given_settings",
    "rope_overrides",
    "yarn_length",
    "batch_defaults",
    "draft_formats",
    "draft_request_sizes",
    "media_cache",
    "mxfp4_method",
    "ngram_options",
    "placeholder_metrics",
    "prompt_text",
    "step_stats",
    "transfer_errors",
)
IN_WORKER = (
    "adaptive_confidence",
    "aligned_cache",
    "cuda_names",
    "delta_warm_up",
    "draft_graph_sizes",
    "graph_capture",
    "idle_adapters",
    "layer_check",
    "no_uva",
    "state_blocks",
    "thinking_warm_up",
    "tensor_check",
    "unchanged_uploads",
    "weak_ref",
)


@functools.cache
def _apply(name: str) -> None:
    importlib.import_module(f"{__name__}.{name}").apply()


def apply(*names: str) -> None:
    """Applies each patch that this process has not applied yet."""
    for name in names:
        _apply(name)
