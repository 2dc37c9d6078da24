"""Points the torch.cuda names that vLLM's runner calls at the NPU.

Cause: the runner, its graph managers, its pipeline handler and the Mooncake store's worker call
these on every platform.
Remove each when vLLM takes it from torch.accelerator or the platform.
"""

import torch

from vllm_ascend.graph import acl_graph

NAMES = {
    "CUDAGraph": acl_graph.AclGraph,
    "Event": torch.npu.Event,
    "graph": acl_graph.capture,
    "current_stream": torch.npu.current_stream,
    "Stream": torch.npu.Stream,
    "stream": torch.npu.stream,
}


def apply() -> None:
    for name, replacement in NAMES.items():
        setattr(torch.cuda, name, replacement)
