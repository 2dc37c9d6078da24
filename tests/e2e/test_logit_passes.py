"""On a card, PyTorch's operators take many times a step's length to reorder rows of logits."""

import re

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from vllm import SamplingParams

from tests.support.checkpoints import VOCAB
from tests.support.engine import Engine

REORDERING = re.compile(r"sort|cum|scatter|index_(copy|put|add|fill)|kthvalue|multinomial")


class OperatorsOnLogits(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        first = args[0] if args else None
        is_float = isinstance(first, torch.Tensor) and first.is_floating_point()
        if is_float and not first.is_cpu and first.shape[-1:] == (VOCAB,):
            self.names.add(operator.name())
        return operator(*args, **kwargs or {})


def operators_of_a_request(llm):
    params = SamplingParams(temperature=0.6, top_k=20, top_p=0.95, max_tokens=6, ignore_eos=True)
    with OperatorsOnLogits() as seen:
        llm.generate({"prompt_token_ids": [1, 2, 3]}, params, use_tqdm=False)
    return seen.names


def operators_of_vllms_filter(llm):
    from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch

    with OperatorsOnLogits() as seen:
        apply_top_k_top_p_pytorch(torch.ones(1, VOCAB).to("npu"), None, torch.ones(1).to("npu"))
    return seen.names


@pytest.mark.parametrize(
    "kind",
    [
        "dspark-reduced",
        *(
            pytest.param(kind, marks=pytest.mark.nightly)
            for kind in (
                None,
                "dflash",
                "dflash2",
                "dspark",
                "speculators-reduced",
                "eagle3-reduced",
            )
        ),
    ],
)
def test_no_step_sorts_scans_or_scatters_logits(checkpoints, kind):
    """Without graphs, which would hide the draft's operators."""
    target = checkpoints.target()
    speculation = kind and checkpoints.speculation(kind, target)
    with Engine(target, speculative_config=speculation, enforce_eager=True) as engine:
        ours, stock = engine.call(operators_of_a_request), engine.call(operators_of_vllms_filter)
    assert "npu::npu_top_k_top_p" in ours
    assert not list(filter(REORDERING.search, ours))
    assert len(list(filter(REORDERING.search, stock))) == 3
