"""Gives a block draft a graph for every batch that is admitted.

Cause: vLLM stops its graphs at the target's largest, which dynamic K can leave smaller.
Remove when it sizes a block draft's graphs by the active requests.
"""

import copy
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager
from vllm.v1.worker.gpu.spec_decode.dflash.cudagraph import DFlashCudaGraphManager

from vllm_ascend.deployment.plan.config import draft_token_cap

initialize = DFlashCudaGraphManager.__init__


def _initialize_with_room(
    self: CudaGraphManager, vllm_config: VllmConfig, *args: Any, **kwargs: Any
) -> None:
    config = copy.copy(vllm_config)
    config.compilation_config = copy.copy(config.compilation_config)
    config.compilation_config.max_cudagraph_capture_size = draft_token_cap(vllm_config)
    initialize(self, config, *args, **kwargs)


def apply() -> None:
    DFlashCudaGraphManager.__init__ = _initialize_with_room
