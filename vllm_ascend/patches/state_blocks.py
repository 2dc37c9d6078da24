"""Lets a hybrid start with fewer cache blocks than --max-num-seqs.

Cause: vLLM wants a block for each of the runner's slots, lest it capture a graph that no batch
can fill. The slots are fixed before the cache's size is known, and our runner has by then dropped
such graphs. Remove when vLLM compares the blocks with the active requests.
"""

from typing import Any

from vllm.config import CompilationConfig, CUDAGraphMode

resolve_mode = CompilationConfig.resolve_cudagraph_mode_and_sizes


def _resolve_for_any_slots(self: CompilationConfig, *args: Any, **kwargs: Any) -> CUDAGraphMode:
    kwargs["max_num_reqs"] = None  # Only that check reads it.
    return resolve_mode(self, *args, **kwargs)


def apply() -> None:
    CompilationConfig.resolve_cudagraph_mode_and_sizes = _resolve_for_any_slots
