"""Gives a draft a graph for every batch that is admitted, and for no other.

Cause: vLLM stops a block draft's graphs at the target's largest, which dynamic K can leave smaller.
It captures EAGLE3's and MTP's up to --max-num-seqs, however few requests are active.
Remove when it sizes a draft's graphs by the active requests.
"""

import copy
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.worker.gpu.spec_decode.dflash.cudagraph import DFlashCudaGraphManager

from vllm_ascend.plan.config import draft_token_cap
from vllm_ascend.plan.sizes import graph_sizes

initialize = DFlashCudaGraphManager.__init__
one_row_sizes = VllmConfig.get_draft_decode_cudagraph_request_sizes


def _initialize_with_room(self: Any, vllm_config: VllmConfig, *args: Any, **kwargs: Any) -> None:
    config = copy.copy(vllm_config)
    config.compilation_config = copy.copy(config.compilation_config)
    config.compilation_config.max_cudagraph_capture_size = draft_token_cap(vllm_config)
    initialize(self, config, *args, **kwargs)


def _admitted_sizes(config: VllmConfig) -> list[int]:
    active, sizes = config.scheduler_config.max_num_active_seqs, one_row_sizes(config)
    return graph_sizes(active) if active and sizes else sizes


def apply() -> None:
    VllmConfig.get_draft_decode_cudagraph_request_sizes = _admitted_sizes
    DFlashCudaGraphManager.__init__ = _initialize_with_room
