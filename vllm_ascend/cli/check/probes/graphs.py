"""ACL graphs. The vendor documents little of the ordering that the plugin depends on."""

from typing import Any

import torch

from vllm_ascend.attention.lengths import start_read
from vllm_ascend.cli.check.probes.attention import FlashLayer, HybridLayer, PagedLayer, Requests
from vllm_ascend.cli.check.probes.base import ROWS, Pairs, captured, noise, npu, probe
from vllm_ascend.cli.check.probes.layers import HEAD, rotary_inputs
from vllm_ascend.cli.check.probes.reference import rotated
from vllm_ascend.graph.acl_graph import AclGraph, capture
from vllm_ascend.kernels.layers.rotary import rotate

CAPTURED = [(4, 4)] * 4
# The lengths change, then the number of requests, and the last batches leave rows to fillers.
STEPS = [
    [(4, 100), (4, 200), (4, 300), (4, 400)],
    [(4, 505), (4, 9), (4, 129), (4, 128)],
    [(2, 70 + 50 * request) for request in range(8)],
    [(4, 260), (4, 33)],
    [(1, 77)],
]
# Each update takes CANN to or from flash decoding, another kernel on another number of cores.
LONG_STEPS = [
    [(4, 1024), (4, 9), (4, 3000), (4, 300)],
    STEPS[0],
    [(2, 12_300), *[(2, 500)] * 7],
    [(16, 12_700)],
]


@probe("Graph: a Triton kernel replays on new inputs")
def kernel_replays() -> Pairs:
    positions, cos_sin_cache = rotary_inputs()
    device_positions = npu(positions)
    query = npu(noise(ROWS, 4 * HEAD))
    device_cache = npu(cos_sin_cache)
    graph, (result, _) = captured(
        lambda: rotate(device_positions, query, None, device_cache, HEAD, True)
    )
    for _ in range(2):
        x = noise(ROWS, 4, HEAD)
        query.copy_(x.flatten(1))
        graph.replay()
        yield result, rotated(x, cos_sin_cache[positions]).flatten(1)


@probe("Flash attention: a graph follows each new schedule", FlashLayer, layers=1)
@probe("Graph: updates change attention's kernel", layers=2, steps=LONG_STEPS, width=100)
@probe("Graph: updates of a hybrid's attention", HybridLayer, layers=1, head_size=256)
@probe("Graph: updates of a window", window=16)
@probe("Graph: updates of a draft's block", causal=False)
@probe("Graph: updates keep their order, with no wait between replays")
def updates(
    kind: type = PagedLayer, layers: int = 6, steps: list[Requests] = STEPS, **shape: Any
) -> Pairs:
    layer = kind(**shape)
    host_query = layer.queries(16)
    query = npu(host_query)
    layer.schedule(CAPTURED)
    # Several layers on one workspace, so that the device falls behind the host.
    graph, outputs = captured(lambda: torch.stack([layer.attend(query) for _ in range(layers)]))
    results = []
    for requests in steps * 2:
        layer.schedule(requests)
        graph.replay()
        results.append(outputs.clone())
    for result, requests in zip(results, steps * 2, strict=True):
        expected = layer.reference(host_query, requests)
        yield result[:, : len(expected)], expected.expand(layers, -1, -1, -1)
        yield result.isfinite(), torch.ones(result.shape, dtype=torch.bool)  # The fillers too.


@probe("Graph: the host reads lengths while the graph waits for them")
def late_lengths() -> Pairs:
    layer = PagedLayer()
    host_query = layer.queries(16)
    query = npu(host_query)
    layer.schedule(CAPTURED)
    graph, result = captured(lambda: layer.attend(query))
    lengths = npu([99, 199, 299, 399], torch.int32) + 1  # Held, as the runner's buffers are.
    finish = start_read(lengths)
    layer.schedule(STEPS[0])
    layer.latest.lengths = lambda: ([4, 8, 12, 16], finish()[0])
    graph.replay()
    yield result, layer.reference(host_query, STEPS[0])


@probe("Graph: 48 graphs of 64 updatable layers in one pool")
def many_graphs() -> Pairs:
    """No source gives a limit for external events, of which each such layer takes one."""
    layer = PagedLayer(heads=2)
    pool = torch.npu.graph_pool_handle()
    host_query = layer.queries(16)
    query = npu(host_query)
    layer.schedule(CAPTURED)
    graphs = [AclGraph() for _ in range(48)]
    outputs = []
    for graph in graphs:
        with capture(graph, pool):
            outputs.append([layer.attend(query) for _ in range(64)][-1])
    for index, requests in ((0, STEPS[0]), (-1, STEPS[1])):
        layer.schedule(requests)
        graphs[index].replay()
        yield outputs[index], layer.reference(host_query, requests)
