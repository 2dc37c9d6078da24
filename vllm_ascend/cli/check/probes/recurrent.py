"""What a hybrid model adds: the gated delta kernels and the chunk operator."""

import itertools
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm.v1.kv_cache_interface import KVCacheLayout, MambaSpec

from vllm_ascend.attention.recurrent import prefill
from vllm_ascend.attention.recurrent.kernels.channel_gates import KdaInputs
from vllm_ascend.attention.recurrent.kernels.convolution import TAPS, DeltaInputs, convolve
from vllm_ascend.attention.recurrent.kernels.delta_rule import recurrent_delta_rule
from vllm_ascend.attention.recurrent.kernels.gated_norm import norm_and_gate
from vllm_ascend.attention.recurrent.kernels.steps import fill_steps, new_steps
from vllm_ascend.cli.check.probes.base import Pairs, Unavailable, noise, npu, probe
from vllm_ascend.cli.check.probes.caches import allocate_pages
from vllm_ascend.cli.check.probes.reference import EPS, normed


def delta_rule(inputs: DeltaInputs | KdaInputs, state: Tensor) -> tuple[Tensor, Tensor]:
    """One request, in a plain loop."""
    query, key, value = (tensor.float() for tensor in inputs[:3])
    if isinstance(inputs, KdaInputs):
        log_decay, beta = inputs.log_decay, inputs.beta
    else:
        log_decay, beta = inputs.gates[0, ..., None], inputs.gates[2]
    query, key = (x.repeat_interleave(len(state) // x.shape[1], 1) for x in (query, key))
    outputs = []
    for q, k, v, g, b in zip(query, key, value, log_decay, beta, strict=True):
        state = state * g.exp()[:, None]
        change = (v - torch.einsum("hvk,hk->hv", state, k)) * b[:, None]
        state = state + change[:, :, None] * k[:, None]
        outputs.append(torch.einsum("hvk,hk->hv", state, q) * k.shape[-1] ** -0.5)
    return torch.stack(outputs), state


class Turn(NamedTuple):
    request: int
    rows: int
    scored: int = 1
    accepted: int = 1


@dataclass(eq=False)
class DeltaLayer:
    """A layer with random weights. Its reference recomputes each request from its first token."""

    key_heads: int = 16
    ratio: int = 3
    size: int = 128
    slots: int = 16
    interleaved: bool = False
    dtype: torch.dtype = torch.bfloat16
    requests: int = 3

    def __post_init__(self) -> None:
        self.heads = self.key_heads * self.ratio
        self.widths = [self.key_heads * self.size] * 2 + [self.heads * self.size] * 2  # Q, K, V, Z
        channels = sum(self.widths[:3])
        pages = 1 + self.requests * self.slots
        self.taps = noise(TAPS, channels, dtype=self.dtype)
        self.bias = noise(self.heads, dtype=self.dtype)
        self.weight = noise(self.size, dtype=self.dtype)
        self.a_log = torch.linspace(-5, 1, self.heads)
        spec = MambaSpec(
            block_size=1,
            shapes=((TAPS - 2 + self.slots, channels), (self.heads, self.size, self.size)),
            dtypes=(self.dtype, torch.float32),
        )
        cache = allocate_pages(spec, pages, KVCacheLayout.LBHNC)
        self.history, self.states = (part.fill_(torch.nan) for part in spec.split_states(cache))
        self.table = 1 + torch.randperm(pages - 1).int().view(self.requests, -1)
        self.kept: dict[int, list[Tensor]] = defaultdict(list)  # Each request's inputs.
        self.accepted = [1] * self.requests

    def step(self, turns: list[Turn], padding: int = 0) -> tuple[Tensor, Tensor]:
        """The kernels' output and the reference's, with `padding` empty requests and spare rows."""
        sizes = [turn.rows for turn in turns] + [0] * padding
        rows = noise(sum(sizes) + padding, sum(self.widths) + 2 * self.heads, dtype=self.dtype)
        rows[sum(sizes) :] = torch.nan
        starts = [0, *itertools.accumulate(sizes)]
        seq_lens = [len(self.kept[turn.request]) + turn.rows for turn in turns] + [0] * padding
        logit_starts = [0, *itertools.accumulate(turn.scored for turn in turns)]
        accepted = [self.accepted[turn.request] for turn in turns] + [1] * padding
        counts = [npu(values, torch.int32) for values in (starts, seq_lens, logit_starts, accepted)]
        block_table = F.pad(self.table[[turn.request for turn in turns]], (0, 0, 0, padding))
        result = self._run(rows, counts, npu(block_table))
        expected = []
        for turn, own in zip(turns, rows.split([*sizes[: len(turns)], padding]), strict=False):
            kept = self.kept[turn.request]
            expected.append(self._reference(torch.stack([*kept, *own]).float())[-turn.rows :])
            kept += own[: turn.rows - turn.scored + turn.accepted]
            self.accepted[turn.request] = turn.accepted
        return result, F.pad(torch.cat(expected), (0, 0, 0, 0, 0, padding))

    def _run(self, rows: Tensor, counts: list[Tensor], block_table: Tensor) -> Tensor:
        groups = self.key_heads if self.interleaved else 1
        widths = [*self.widths, self.heads, self.heads]
        parts = [part.unflatten(1, (groups, -1)) for part in rows.split(widths, 1)]
        qkvz = npu(torch.cat(parts[:4], -1))
        ba = npu(torch.cat(parts[4:], -1).flatten(1))
        starts, seq_lens, logit_starts, accepted = counts
        steps = new_steps(len(block_table), block_table.device)
        fill_steps(
            steps,
            starts,
            seq_lens,
            logit_starts,
            accepted,
            num_state_slots=self.slots,
            block_size=1 << 20,
            max_num_blocks=self.slots,
        )
        inputs = convolve(
            qkvz.flatten(1),
            ba,
            conv_weight=npu(self.taps),
            a_log=npu(self.a_log),
            dt_bias=npu(self.bias),
            conv_state=self.history,
            steps=steps,
            block_table=block_table,
            interleaved=self.interleaved,
        )
        output = torch.empty_like(inputs.value)
        recurrent_delta_rule(inputs, self.states, steps, block_table, output)
        z = qkvz[..., -parts[3].shape[-1] :]
        if not self.interleaved:
            z = z.view_as(output)
        norm_and_gate(output, z, npu(self.weight), EPS, silu=True, steps=steps)
        return output

    def _reference(self, rows: Tensor) -> Tensor:
        qkv, z, b, a = rows.split([sum(self.widths[:3]), self.widths[3], self.heads, self.heads], 1)
        windows = F.pad(qkv, (0, 0, TAPS - 1, 0)).unfold(0, TAPS, 1)
        convolved = F.silu((windows * self.taps.T).sum(-1)).split(self.widths[:3], 1)
        query, key, value = (part.unflatten(1, (-1, self.size)) for part in convolved)
        query, key = (x * (x.square().sum(-1, True) + 1e-6).rsqrt() for x in (query, key))
        log_decay = -self.a_log.exp() * F.softplus(a + self.bias)
        gates = torch.stack([log_decay, log_decay.exp(), b.sigmoid()])
        inputs = DeltaInputs(query.to(self.dtype), key.to(self.dtype), value.to(self.dtype), gates)
        output, _ = delta_rule(inputs, torch.zeros(self.heads, self.size, self.size))
        return normed(output, self.weight) * F.silu(z.view_as(output))


@probe("Gated delta: Qwen3-Next's interleaved heads", ratio=2, interleaved=True)
@probe("Gated delta: prompts, 15 drafts, rejection and padding")
def gated_delta(ratio: int = 3, interleaved: bool = False) -> Pairs:
    layer = DeltaLayer(ratio=ratio, interleaved=interleaved, requests=2)
    yield layer.step([Turn(0, 16, 16, 1), Turn(1, 5)], padding=1)
    yield layer.step([Turn(1, 16, 16, 9), Turn(0, 4, 4, 4)])
    yield layer.step([Turn(0, 1), Turn(1, 2, 2, 1)], padding=2)


@probe("Chunk operator: decay far stronger than its page allows", strongest=80.0)
@probe("Chunk operator: prompts of 65 and 200 tokens")
def chunk_operator(strongest: float = 1.0) -> Pairs:
    key_heads, heads, size = 4, 12, 128
    lengths = [65, 200]
    if not prefill.has_operator(key_heads, heads, size, torch.bfloat16):
        raise Unavailable("This CANN lacks it, so long prompts run row by row.")
    query, key = F.normalize(noise(2, sum(lengths), key_heads, size).float(), dim=-1).bfloat16()
    value = noise(sum(lengths), heads, size)
    initial = noise(len(lengths), heads, size, size) / 8
    gates = torch.rand(3, sum(lengths), heads)
    gates[0] *= -strongest * torch.logspace(-3, 0, heads)
    inputs = DeltaInputs(npu(query), npu(key), npu(value), npu(gates))
    output, last = prefill.run_chunks(inputs, slice(None), npu(lengths, torch.int32), npu(initial))
    for rows, state, result in zip((slice(65), slice(65, None)), initial, last, strict=True):
        own = DeltaInputs(query[rows], key[rows], value[rows], gates[:, rows])
        yield from zip((output[rows], result), delta_rule(own, state), strict=True)
