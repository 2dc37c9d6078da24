"""The graphs that vLLM captured, in the plan's terms."""

from collections.abc import Iterator

from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager

from vllm_ascend.deployment.plan.model import Graph


def graphs_of(owner: object) -> Iterator[Graph]:
    """`owner` is the runner or its proposer."""
    for manager in getattr(owner, "__dict__", {}).values():
        if isinstance(manager, CudaGraphManager):
            for batch in manager.graphs:
                yield Graph(batch.num_tokens, batch.uniform_token_count and batch.num_reqs)
            if pieces := manager.breakable_cg_runner:
                for entry in pieces.entries.values():
                    yield Graph(entry.batch_descriptor.num_tokens, None, entry.capture.num_graphs)
