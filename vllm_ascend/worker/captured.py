"""The graphs that vLLM captured, in the plan's terms."""

from collections.abc import Iterator

from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager

from vllm_ascend.deployment.plan.model import Graph


def graphs_of(owner: object) -> Iterator[Graph]:
    """`owner` is the runner or its proposer, which is None without speculation."""
    if owner is None:
        return
    for manager in vars(owner).values():
        if not isinstance(manager, CudaGraphManager):
            continue
        for batch in manager.graphs:
            requests = batch.num_reqs if batch.uniform_token_count else None
            yield Graph(rows=batch.num_tokens, requests=requests)
        if manager.breakable_cg_runner:
            for entry in manager.breakable_cg_runner.entries.values():
                assert entry.capture is not None
                yield Graph(rows=entry.batch_descriptor.num_tokens, pieces=entry.capture.num_graphs)
