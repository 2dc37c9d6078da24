"""Changes to vLLM and PyTorch where they have no seam, one file for each.

tests/ut/patches holds a test for each, which fails once it is unneeded or its target changes.
"""

import functools
import importlib

# Before vLLM imports Triton. The software NPU is a backend of stock Triton, and needs neither.
ON_CARD = ("launcher_cxx20", "triton_ascend")
# Any process may build a configuration or run the scheduler.
EVERYWHERE = (
    "damaged_header",
    "environment_table",
    "batch_defaults",
    "draft_formats",
    "draft_request_sizes",
    "placeholder_metrics",
)
IN_WORKER = (
    "adaptive_confidence",
    "cuda_names",
    "delta_warm_up",
    "draft_graph_sizes",
    "empty_grid",
    "graph_capture",
    "layer_check",
    "no_uva",
    "thinking_warm_up",
    "tensor_check",
    "weak_ref",
)
FOR_DEEPSEEK_V4 = "compressed_attention"  # It imports that model, which no other worker needs.


@functools.cache
def _apply(name: str) -> None:
    importlib.import_module(f"{__name__}.{name}").apply()


def apply(*names: str) -> None:
    """Each only once."""
    for name in names:
        _apply(name)
