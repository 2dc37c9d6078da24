"""Moving experts, which rests on where each layout keeps an expert's bytes."""

from vllm_ascend.cli.check.probes.base import Pairs, captured, npu, probe
from vllm_ascend.cli.check.probes.experts import Experts, Int8Experts, W4A8Experts
from vllm_ascend.ops.moe.balance_weights import movable


@probe("Balancer: W4A8 experts move as bytes under a graph", W4A8Experts)
@probe("Balancer: W8A8 experts move as bytes under a graph", Int8Experts)
def moved_experts(kind: type[Experts]) -> Pairs:
    layer = kind(hidden=256, width=128)
    inputs = layer.inputs()
    buffers = [npu(values) for values in inputs]
    graph, result = captured(lambda: layer.run(*buffers))
    for name, tensor in vars(layer.layer).items():
        if name.startswith(("w13_", "w2_")):
            experts = movable(tensor)
            arrived = experts[0].new_empty(experts.shape[1])
            arrived.copy_(experts[0].cpu())  # As from another rank.
            experts[0].copy_(experts[3])
            experts[3].copy_(arrived)
    for weight in (layer.gate_up, layer.down):
        weight[[0, 3]] = weight[[3, 0]]
    graph.replay()
    yield result, layer.reference(*inputs)
