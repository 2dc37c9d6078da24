"""Long prefills, on the vendor's chunk operator."""

import functools

import torch
import torch_npu
from torch import Tensor
from vllm.logger import init_logger
from vllm.model_executor.layers.mamba.ops.gather_initial_states import gather_initial_states
from vllm.model_executor.layers.mamba.ops.scatter_states import scatter_states
from vllm.utils.mem_constants import MiB_bytes

from vllm_ascend.attention.dense.limits import CUBE_CORES
from vllm_ascend.attention.recurrent.backend import LONG, RecurrentMetadata
from vllm_ascend.attention.recurrent.kernels.convolution import DeltaInputs

logger = init_logger(f"vllm.{__name__}")


def workspace_bytes(value_heads: int, size: int) -> int:
    """By chunk_gated_delta_rule_tiling.cpp, less the fp32 copy of each request's state."""
    rows_at_once = CUBE_CORES * 2 * LONG
    bytes_per_head = 2 * (5 * size + LONG) + 4
    return 25 * MiB_bytes + rows_at_once * value_heads * bytes_per_head


def run_chunks(
    inputs: DeltaInputs, rows: slice, lengths: Tensor, initial: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns the outputs of `rows`, and each request's last state."""
    query, key, value, (log_decay, _, beta) = inputs
    return torch_npu.npu_chunk_gated_delta_rule(
        query[rows],
        key[rows],
        value[rows],
        beta=beta[rows].to(value.dtype),
        initial_state=initial,
        actual_seq_lengths=lengths,
        scale=query.shape[-1] ** -0.5,
        g=log_decay[rows],
    )


@functools.cache
def has_operator(key_heads: int, value_heads: int, size: int, dtype: torch.dtype) -> bool:
    """Some builds of CANN lack it (the official plugin's gdn.py), so try it once."""
    if dtype == torch.float16:
        return False
    zeros = functools.partial(torch.zeros, dtype=dtype, device="npu")
    keys = zeros(LONG, key_heads, size)
    gates = zeros(3, LONG, value_heads, dtype=torch.float32)
    inputs = DeltaInputs(query=keys, key=keys, value=zeros(LONG, value_heads, size), gates=gates)
    lengths = zeros(1, dtype=torch.int32) + LONG
    state = zeros(1, value_heads, size, size)
    try:
        run_chunks(inputs, slice(None), lengths, state)
        torch.npu.synchronize()
    except RuntimeError as error:
        reason = str(error).splitlines()[0]
        logger.warning("Long prompts run row by row, without CANN's chunk operator: %s", reason)
        return False
    return True


def prefill(
    inputs: DeltaInputs, states: Tensor, metadata: RecurrentMetadata, output: Tensor
) -> None:
    rows = slice(metadata.long_starts[0], metadata.long_starts[-1])
    lengths, pages, resumes = metadata.prefills
    initial = gather_initial_states(states, pages, resumes, output.dtype)
    output[rows], last = run_chunks(inputs, rows, lengths, initial)
    scatter_states(states, last, pages)
