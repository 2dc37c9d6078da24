"""What the operators take besides their results, against what the profile and `plan` allow."""

import pytest
import torch
import torch_npu

from vllm_ascend.attention.latent import limits, sparse
from vllm_ascend.attention.recurrent import prefill
from vllm_ascend.attention.recurrent.kernels.convolution import DeltaInputs

pytestmark = pytest.mark.software_npu


def zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype, device="npu")


def ints(values):
    return torch.tensor(values, dtype=torch.int32).to("npu")


def workspace_of(call):
    torch.npu.synchronize()
    torch.npu.reset_peak_memory_stats()
    _results = call()
    torch.npu.synchronize()
    return torch.npu.max_memory_allocated() - torch.npu.memory_allocated()


@pytest.mark.parametrize("requests", [1, 40])
def test_the_workspace_of_the_chunk_operator(requests):
    """With Qwen3.5-27B's heads. The estimate is for 24 cores, and the software A2 has 20."""
    heads, size = 48, 128
    keys, gates = zeros(requests, 16, size), zeros(3, requests, heads, dtype=torch.float32)
    inputs = DeltaInputs(keys, keys, zeros(requests, heads, size), gates)
    lengths, states = ints([1] * requests), zeros(requests, heads, size, size)
    taken = workspace_of(lambda: prefill.run_chunks(inputs, slice(None), lengths, states))
    fp32_states = 2 * states.nbytes
    assert 0.8 < (taken - fp32_states) / prefill.workspace_bytes(heads, size) <= 1.001


def sparse_inputs(rows, heads):
    batch = sparse.Batch(ints([rows]), ints([rows]), ints([[0]]))
    queries = zeros(rows, heads, 512), zeros(rows, heads, 64)
    keys = zeros(1, 128, 1, 512), zeros(1, 128, 1, 64)
    return zeros(rows, 1, 1, dtype=torch.int32), queries, keys, batch


def test_the_workspace_of_sparse_attention():
    """By its tiling source, a full tile takes 86 MiB on 20 cores and 100 on 24."""
    inputs = sparse_inputs(rows=8, heads=16)
    taken = workspace_of(lambda: sparse.attend_to(*inputs, 1.0, sparse.CAUSAL))
    assert 86 << 20 < taken < limits.WORKSPACE_BYTES * 20 / 24


def test_paged_sparse_attention_gives_no_lse():
    listed, (query, query_rope), (key, key_rope), batch = sparse_inputs(rows=1, heads=16)
    with pytest.raises(RuntimeError, match="a paged cache gives no LSE"):
        torch_npu.npu_sparse_flash_attention(
            query,
            key,
            key,
            listed,
            1.0,
            block_table=batch.block_table,
            actual_seq_lengths_query=batch.query_ends,
            actual_seq_lengths_kv=batch.kv_lens,
            query_rope=query_rope,
            key_rope=key_rope,
            layout_query="TND",
            layout_kv="PA_BSND",
            attention_mode=sparse.ABSORBED,
            return_softmax_lse=True,
        )
