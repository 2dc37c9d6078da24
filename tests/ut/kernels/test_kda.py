"""KDA's kernels against a plain loop, on the inputs that break a careless chunked form."""

import json
import random

import pytest
import torch
import torch.nn.functional as F
from transformers.models.kimi_linear.modeling_kimi_linear import recurrent_kimi_delta_attention

from tests.ut.kernels.test_check import run_python
from vllm_ascend.cli.check import probes
from vllm_ascend.cli.check.probes import kda
from vllm_ascend.cli.check.probes.base import difference
from vllm_ascend.cli.check.probes.recurrent import delta_rule


@pytest.fixture(autouse=True)
def on_an_npu(device):
    if device != "npu":
        pytest.skip("the probes are written for an NPU")


def worst_error(inputs, lengths, in_chunks=True):
    """As a share of the largest expected value, of any request's outputs or last state."""
    pairs = kda.prefills(inputs, lengths, in_chunks)
    errors = [
        (result.cpu() - expected).abs().max() / expected.abs().max() for result, expected in pairs
    ]
    return torch.stack(errors).nan_to_num(torch.inf).max().item()


def test_the_plain_loop_is_transformers():
    inputs, state = kda.random_inputs(9, 5.0, torch.float32), torch.randn(6, 128, 128)
    output, last = delta_rule(inputs, state)
    expected = recurrent_kimi_delta_attention(
        *(tensor[None] for tensor in inputs), initial_state=state.mT[None], output_final_state=True
    )
    torch.testing.assert_close((output[None], last.mT[None]), expected)


@pytest.mark.parametrize("in_chunks", [True, False])
def test_requests_of_any_length(in_chunks):
    lengths = [1, 16, 17, 64, 65, 128, *random.Random(0).sample(range(2, 200), 3)]
    inputs = kda.random_inputs(sum(lengths), 5.0, torch.float32, num_heads=2)
    assert worst_error(inputs, lengths, in_chunks) < 1e-4


@pytest.mark.parametrize(("log_decay", "most"), [(0, 1e-4), (-5, 1e-4), (-9, 1e-4), (-300, 5e-4)])
def test_every_token_at_one_decay(log_decay, most):
    """At -5, K3's bound, 18 tokens already span all that fp32 holds."""
    inputs = kda.random_inputs(300, 1.0, torch.float32, num_heads=2)
    inputs.log_decay.fill_(log_decay)
    assert worst_error(inputs, [100, 200]) < most


def test_tokens_that_forget_everything_between_tokens_that_forget_nothing():
    inputs = kda.random_inputs(300, 0.01, torch.float32, num_heads=2)
    inputs.log_decay[torch.rand_like(inputs.log_decay) < 0.1] = -1e4
    assert worst_error(inputs, [100, 200]) < 5e-4


@pytest.mark.parametrize(("dtype", "most"), [(torch.float32, 1e-4), (torch.bfloat16, 0.05)])
def test_keys_that_are_nearly_alike(dtype, most):
    """As a repeated token gives. The triangular system is then far from the identity.

    Its sums cancel, so bf16 operands cost 0.04 here even if all else is done in fp64.
    """
    inputs = kda.random_inputs(192, 0.001, dtype, num_heads=2)
    inputs.key.copy_(F.normalize(inputs.key[0] + 0.05 * inputs.key.float(), dim=-1))
    inputs.beta.fill_(0.99)
    assert worst_error(inputs, [192]) < most


def test_fp16_takes_its_products_in_fp32():
    assert worst_error(kda.random_inputs(130, 9.0, torch.float16, num_heads=2), [130]) < 2e-3


@pytest.mark.parametrize("name", [name for name in probes.PROBES if "KDA" in name] + ["SiTU"])
def test_the_probes_pass(name):
    finding = probes.run(name)
    assert finding.status == "ok", finding


def test_attention_residuals_of_a_width_that_no_tile_divides():
    assert not any(difference(*pair) for pair in kda.attention_residuals(width=1500))


@pytest.mark.nightly
@pytest.mark.software_npu
def test_chunks_cost_at_most_a_quarter_of_rows():
    costs = json.loads(run_python("-m", "tools.kernel_check.kda_work", "--heads", "6", "--json"))
    assert sum(costs["chunks"].values()) <= sum(costs["rows"].values()) / 4
