"""Our routing against transformers' routers, and vLLM's own definition where it has none."""

import inspect

import pytest
import torch
import torch_npu
from transformers import DeepseekV3Config
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3TopkRouter
from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import grouped_topk

from vllm_ascend.ops.moe.routing import Gating


def spread(weights, ids, experts):
    return torch.zeros(len(ids), experts).scatter(1, ids.cpu().long(), weights.cpu().float())


def routed(gating, logits):
    bias = None if gating.bias is None else gating.bias.to("npu")
    weights, ids, _ = gating._replace(bias=bias).route(logits.to("npu"), None)
    return spread(weights, ids, logits.shape[1])


@pytest.mark.parametrize(("experts", "groups", "kept"), [(256, 8, 4), (384, 1, 1), (24, 4, 2)])
@torch.no_grad()
def test_as_transformers(experts, groups, kept):
    torch.manual_seed(0)
    config = DeepseekV3Config(hidden_size=32, n_routed_experts=experts, n_group=groups)
    config.topk_group = kept
    router = DeepseekV3TopkRouter(config)
    router.weight.normal_(std=0.3), router.e_score_correction_bias.uniform_(0, 0.5)
    logits, weights, ids = router(torch.randn(50, 32))
    bias, scale = router.e_score_correction_bias, config.routed_scaling_factor
    ours = routed(Gating(8, True, "sigmoid", bias, groups, kept, scale), logits)
    torch.testing.assert_close(ours, spread(weights, ids, experts))


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize(("sigmoid", "renormalize"), [(True, True), (False, True), (False, False)])
@pytest.mark.parametrize(("groups", "kept", "scale"), [(1, 1, 1.0), (1, 1, 2.0), (4, 2, 16.0)])
def test_as_vllm(biased, sigmoid, renormalize, groups, kept, scale):
    torch.manual_seed(0)
    logits, bias = torch.randn(50, 24), torch.randn(24) / 8 if biased else None
    scoring = "sigmoid" if sigmoid else "softmax"
    expected = inspect.unwrap(grouped_topk)(
        logits, logits, 4, renormalize, groups, kept, scoring, scale, bias
    )
    ours = routed(Gating(4, renormalize, scoring, bias, groups, kept, scale), logits)
    torch.testing.assert_close(ours, spread(*expected, 24))


@pytest.mark.software_npu
def test_one_operator_and_one_more_for_padding():
    from vllm_ascend.sim import trace

    logits, bias = torch.randn(4, 16).to("npu"), torch.randn(16).to("npu")
    padding = torch.tensor([False, False, False, True], device="npu")
    for marks, count in [(None, 1), (padding, 2)]:
        with trace.record() as events:
            routes = Gating(2, True, "sigmoid", bias, 4, 2, 2.5).route(logits, marks)
        assert sum(event.kind == "launch" for event in events) == count
    assert (routes.topk_ids.cpu() == 16).all(dim=1).tolist() == padding.tolist()


@pytest.mark.software_npu
@pytest.mark.parametrize(
    ("rule", "experts", "options"),
    [
        ("3 experts or more", 8, dict(group_count=4)),
        ("groups are equal", 13, dict(group_count=4)),
        ("at most 2048", 512, dict(group_count=128)),
        ("hold k experts", 12, dict(group_count=4)),
        ("renorm is 0", 8, dict(renorm=1)),
        ("the type of x", 8, dict(bias=torch.float32)),
    ],
)
def test_the_operators_limits(rule, experts, options):
    if "bias" in options:
        options = dict(bias=torch.zeros(experts, dtype=options["bias"], device="npu"))
    logits = torch.zeros(2, experts, dtype=torch.bfloat16, device="npu")
    with pytest.raises(RuntimeError, match=rule):
        torch_npu.npu_moe_gating_top_k(logits, 4, **options)
