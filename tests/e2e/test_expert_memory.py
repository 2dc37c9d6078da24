"""`vllm-ascend plan` against an engine whose peak is in its experts."""

import pytest

from tests.e2e.test_planned_memory import compare
from tests.support import quantised
from tests.support.planning import Deployment

pytestmark = pytest.mark.nightly


@pytest.mark.parametrize(
    ("hidden", "width", "int8"),
    [(4096, 32, False), (64, 2048, True)],
    ids=["rows wider than the experts", "the fused int8 product's workspace"],
)
def test_the_activations(checkpoints, hidden, width, int8):
    target = checkpoints.target(
        "qwen3_moe",
        hidden_size=hidden,
        moe_intermediate_size=width,
        num_hidden_layers=1,
        num_experts=8,
        num_experts_per_tok=8,
    )
    if int8:
        target = quantised.modelslim(checkpoints, target)
    deployment = Deployment(target, gib=3, max_num_batched_tokens=4096, enforce_eager=True)
    assert 0.95 < compare(deployment)["activations"] < 1.1
