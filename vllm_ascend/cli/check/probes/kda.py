"""What Kimi-K3 adds: KDA's gates, its kernels on the matrix units, attention residuals and SiTU."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_ascend.attention.recurrent.kernels.channel_gates import KdaInputs, channel_gates
from vllm_ascend.attention.recurrent.kernels.chunks import Chunks, chunked_kda
from vllm_ascend.attention.recurrent.kernels.delta_rule import recurrent_delta_rule
from vllm_ascend.attention.recurrent.kernels.steps import fill_steps, new_steps
from vllm_ascend.cli.check.probes.base import ROWS, Pairs, noise, npu, probe
from vllm_ascend.cli.check.probes.recurrent import delta_rule
from vllm_ascend.cli.check.probes.reference import EPS
from vllm_ascend.kernels.layers.attention_residuals import mix_residuals
from vllm_ascend.kernels.layers.situ import situ

HEADS = 6
HEAD_DIM = 128


def random_inputs(
    num_tokens: int, strongest: float, dtype: torch.dtype, num_heads: int = HEADS
) -> KdaInputs:
    """Each head has channels that hardly decay, and others whose log falls by up to `strongest`."""
    shape = num_tokens, num_heads, HEAD_DIM
    query, key = F.normalize(torch.randn(2, *shape), dim=-1).to(dtype)
    log_decay = -strongest * torch.rand(shape) * torch.logspace(-4, 0, HEAD_DIM)
    beta = torch.rand(num_tokens, num_heads)
    return KdaInputs(query, key, noise(*shape, dtype=dtype), log_decay, beta)


def prefills(inputs: KdaInputs, lengths: list[int], in_chunks: bool) -> Pairs:
    """Every second request resumes from a saved state. The others find NaN in their pages."""
    starts = [0, *itertools.accumulate(lengths)]
    num_reqs, num_heads = len(lengths), inputs.value.shape[1]
    resumes = torch.arange(num_reqs) % 2 == 1
    initial = torch.randn(num_reqs, num_heads, HEAD_DIM, HEAD_DIM) / 8
    initial[~resumes] = torch.nan
    states = npu(torch.cat([initial[:1], initial]))  # After the null block.
    block_table = npu(torch.arange(1, num_reqs + 1)[:, None], torch.int32)
    steps = new_steps(num_reqs, states.device)
    fill_steps(
        steps,
        query_start_loc=npu(starts, torch.int32),
        seq_lens=npu(torch.tensor(lengths) + resumes, torch.int32),
        cu_num_logits=npu(torch.arange(num_reqs + 1), torch.int32),
        num_accepted_tokens=npu([1] * num_reqs, torch.int32),
        num_state_slots=1,
        block_size=1 << 20,
        max_num_blocks=1,
    )
    on_device = KdaInputs(*map(npu, inputs))
    output = torch.empty_like(on_device.value)
    if in_chunks:
        chunks = Chunks.of(starts, states.device)
        chunked_kda(on_device, chunks, states, steps, block_table, output)
    else:
        recurrent_delta_rule(on_device, states, steps, block_table, output)
    for request, (start, end) in enumerate(itertools.pairwise(starts)):
        own = KdaInputs(*(tensor[start:end] for tensor in inputs))
        expected_output, expected_state = delta_rule(own, initial[request].nan_to_num())
        yield output[start:end], expected_output
        # The products round the state as they do the output.
        yield states[1 + request].to(output.dtype), expected_state


@probe("KDA in chunks: a decay without a bound", [65, 200], strongest=80.0, in_chunks=True)
@probe("KDA in chunks: prompts of 65 and 200 tokens", [65, 200], strongest=5.0, in_chunks=True)
@probe("KDA row by row", [5, 16], strongest=5.0, in_chunks=False)
def kda(lengths: list[int], strongest: float, in_chunks: bool) -> Pairs:
    yield from prefills(random_inputs(sum(lengths), strongest, torch.bfloat16), lengths, in_chunks)


@probe("KDA's gates")
def gates() -> Pairs:
    f, projected = 4 * noise(ROWS, HEADS * HEAD_DIM), noise(ROWS, HEAD_DIM + HEADS)
    a_log, dt_bias = torch.linspace(-1, 2, HEADS), torch.randn(HEADS * HEAD_DIM)
    dt, rate = (f + dt_bias).unflatten(1, (HEADS, -1)), a_log.exp()[:, None]
    b = npu(projected)[:, HEAD_DIM:]
    for bound, expected in ((None, -rate * F.softplus(dt)), (-5.0, -5 * (rate * dt).sigmoid())):
        log_decay, beta = channel_gates(npu(f), b, npu(a_log), npu(dt_bias), bound)
        yield log_decay, expected
        yield beta, projected[:, HEAD_DIM:].float().sigmoid()


def _mixture(sums: Tensor, weight: Tensor) -> Tensor:
    scores = F.rms_norm(sums, sums.shape[-1:], eps=EPS) @ weight
    return (scores.softmax(dim=1)[..., None] * sums).sum(dim=1)


@probe("Attention residuals: up to nine sums of 7,168")
def attention_residuals(width: int = 7168) -> Pairs:
    norm_weight, query = noise(width), noise(1, width) * width**-0.5
    for num_blocks, write_index in ((0, 0), (3, 3), (8, -1)):
        prefix, delta, blocks = noise(ROWS, width), noise(ROWS, width), noise(ROWS, 8, width)
        blocks[:, num_blocks:] = torch.nan
        new_prefix, new_blocks = npu(prefix), npu(blocks)
        output = mix_residuals(
            new_prefix,
            npu(delta),
            new_blocks,
            num_blocks=num_blocks,
            norm_weight=npu(norm_weight),
            query=npu(query),
            eps=EPS,
            write_index=write_index,
        )
        total = prefix + delta
        sums = torch.cat([blocks[:, :num_blocks], total[:, None]], dim=1).float()
        yield output, _mixture(sums, norm_weight.float() * query[0].float())
        yield new_prefix, total
        if write_index >= 0:
            yield new_blocks[:, : write_index + 1], sums


@probe("SiTU")
def situ_activation() -> Pairs:
    for width, scale in ((3072, 4), (384, 400)):  # The second overflows the exponentials.
        gate_up = scale * noise(ROWS, 2 * width)
        gate, up = gate_up.float().chunk(2, dim=1)
        expected = 4 * (gate / 4).tanh() * gate.sigmoid() * 25 * (up / 25).tanh()
        yield situ(npu(gate_up), beta=4.0, linear_beta=25.0), expected
        first_rows = situ(npu(gate_up), beta=4.0, linear_beta=25.0, num_used_rows=npu(9))[:9]
        yield first_rows, expected[:9]
