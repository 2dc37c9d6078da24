"""Work reaches every core, by running what Huawei's compiler makes of the kernels."""

import json

import pytest

from tests.ut.kernels.test_check import run_python

pytestmark = pytest.mark.software_npu  # They set triton-ascend beside stock Triton.

MEASURE = """
import json
from tools.kernel_check import toolchain

toolchain.activate()
from tools.kernel_check import spread
from vllm_ascend.kernels.layers import tiling

tiling.vector_cores = lambda: 40
# A multiple of eight requests is the worst case for a fixed stride between a chunk's spans.
batch = spread.Batch(decodes=15, chunk=1000)
convolution = spread.convolution(batch)
one_request = dict(spread.deepseek_v4_attention(spread.Batch(decodes=1)))
figures = {
    "decode cores": spread.cores_that_convolve_decodes(batch, convolution),
    "imbalance": spread.imbalance(convolution),
    "inputs": spread.imbalance(one_request["Attention's inputs"]),
    "inverse": spread.imbalance(one_request["Inverse rotation"]),
}
print(json.dumps(figures))
"""


@pytest.fixture(scope="module")
def figures():
    return json.loads(run_python("-c", MEASURE))


def test_decodes_beside_a_long_chunk_are_convolved_on_every_core(figures):
    assert figures["decode cores"] == 40


def test_so_is_the_chunk(figures):
    assert figures["imbalance"] < 1.25


def test_the_cores_share_the_heads_of_a_lone_deepseek_v4_request(figures):
    """With a core for each of its four tokens, the busiest would do ten times the mean."""
    assert figures["inputs"] < 1.5
    assert figures["inverse"] < 1.5
