"""Qwen4's own kernels, at the sizes of Qwen3.8-Flash-Next."""

import torch
import torch.nn.functional as F

from vllm_ascend.attention.ngram.convolution_kernel import add_convolved
from vllm_ascend.attention.ngram.table_kernels import fill_ngrams, look_up_ngrams, new_ngrams
from vllm_ascend.attention.recurrent.kernels.steps import fill_steps, new_steps
from vllm_ascend.cli.check.probes.base import ROWS, Pairs, noise, npu, probe
from vllm_ascend.cli.check.probes.reference import EPS, normed, rotary_table, rotated
from vllm_ascend.kernels.layers.streams import combine_and_norm, gate_by_keys
from vllm_ascend.models.qwen4.inputs_kernel import sparse_inputs

WIDTH = 2560
STREAMS = 4
VOCAB_SIZE = 248_320
EOS = 248_044


@probe("Kernel: n-grams, from an int8 table", is_int8=True)
@probe("Kernel: n-grams and their 64-bit hash", is_int8=False)
def ngrams(is_int8: bool) -> Pairs:
    """No vendor page promises a product and a remainder of 63 bits on the scalar unit."""
    history = torch.randint(VOCAB_SIZE, (2, 80)).int()
    history[1, 9::7] = EOS
    spans = [(1, 10, 70), (0, 0, 7)]  # Each request's row of the history, and its new tokens.
    tokens = torch.cat([history[slot, start:end] for slot, start, end in spans])
    found = new_ngrams(ROWS, torch.device("npu"))
    fill_ngrams(
        found,
        input_ids=npu(tokens),
        query_start_loc=npu([0, 60, ROWS], torch.int32),
        idx_mapping=npu([1, 0], torch.int32),
        num_computed_tokens=npu([0, 10], torch.int32),
        all_token_ids=npu(history),
        ngram_size=3,
        eos_token_id=EOS,
    )
    windows = F.pad(history, (2, 0), value=EOS).unfold(1, 3, 1).flip(-1)
    expected = torch.cat([windows[slot, start:end] for slot, start, end in spans])
    expected[expected[:, 1] == EOS, 2] = EOS
    yield found[:, :3], expected

    multipliers = torch.randint(2**44, 2**63 // VOCAB_SIZE, (3,)) | 1
    sizes = 211 + torch.arange(16)
    offsets = sizes.cumsum(0) - sizes
    first, second, third = (expected * multipliers).unbind(1)
    hashes = torch.stack([first ^ second, first ^ second ^ third], dim=1)
    rows = hashes.repeat_interleave(8, dim=1) % sizes + offsets
    table, scales = noise(int(sizes.sum()), 160), None
    values = table.float()
    if is_int8:
        table, scales = (30 * values).clamp(-127, 127).to(torch.int8), torch.rand(len(table), 5)
        values = table * scales.repeat_interleave(32, dim=1)
    own = slice(500, 3000)  # Other ranks have the rest.
    result = look_up_ngrams(
        found,
        npu(multipliers),
        npu(sizes),
        npu(offsets),
        npu(table[own]),
        scales=None if scales is None else npu(scales[own]),
        first_row=own.start,
        dtype=torch.bfloat16,
    )
    is_own = (rows >= own.start) & (rows < own.stop)
    yield result, (values[rows] * is_own[..., None]).flatten(1)


@probe("Kernel: the n-gram layer's gate and dilated convolution")
def ngram_layer() -> Pairs:
    channels = STREAMS * WIDTH
    kv, streams = noise(ROWS, channels + WIDTH), noise(ROWS, channels)
    weights = noise(3, STREAMS, WIDTH) / 4
    key, value = npu(kv).tensor_split([channels], dim=1)
    key_weight, query_weight, weight = npu(weights)
    gated, inputs = gate_by_keys(key, value, npu(streams), key_weight, query_weight, weight, EPS)
    key_factor, query_factor, factor = 1 + weights.float()
    scores = normed(kv[:, :channels].view(ROWS, STREAMS, -1), key_factor)
    scores = (scores * normed(streams.view(ROWS, STREAMS, -1), query_factor)).sum(-1) / WIDTH**0.5
    gates = (scores.sign() * scores.abs().sqrt()).sigmoid()
    expected = gates[..., None] * kv[:, None, channels:]
    yield gated, expected.flatten(1)
    yield inputs, normed(expected, factor).flatten(1)

    # One request resumes after two accepted tokens of three, and scores its last.
    taps, history = noise(4, channels), noise(2, 11, channels)
    steps, state = new_steps(1, torch.device("npu")), npu(history)
    starts, seq_lens, logits, accepted = (
        npu(values, torch.int32) for values in ([0, ROWS], [100], [0, 1], [2])
    )
    fill_steps(steps, starts, seq_lens, logits, accepted, 3, block_size=128, max_num_blocks=3)
    block_table = npu([[1, 0, 0]], torch.int32)
    add_convolved(inputs, npu(taps), 3, gated, npu(streams), state, steps, block_table)
    seen = torch.cat([history[1, 1:10], inputs.cpu()])
    convolved = sum(seen[3 * tap : 3 * tap + ROWS].float() * taps[tap] for tap in range(4))
    yield gated, expected.flatten(1) + F.silu(torch.as_tensor(convolved)) + streams
    yield state[1, :9], seen[-9:]


@probe("Kernel: Qwen4's residual streams")
def residual_streams() -> Pairs:
    streams, output = noise(ROWS, STREAMS, WIDTH), noise(ROWS, WIDTH)
    injection, weight = 4 * noise(ROWS, STREAMS), noise(STREAMS, WIDTH)
    combined, result = combine_and_norm(
        npu(streams.flatten(1)), STREAMS, npu(output), npu(injection), npu(weight), EPS
    )
    expected = streams + 2 * (injection.float() / STREAMS).sigmoid()[..., None] * output[:, None]
    yield combined, expected.flatten(1)
    yield result, normed(expected, 1 + weight.float()).flatten(1)


@probe("Kernel: Qwen4's queries, latents and index states")
def attention_inputs() -> Pairs:
    qkv, index_qk = noise(ROWS, 2 * 24 + 4, 256), noise(ROWS, 5, 128)
    weights = noise(256), noise(256), noise(128)
    table, positions = rotary_table(64).bfloat16(), torch.randint(500, (3, ROWS))
    axes = torch.arange(32) % 3
    angles = table[positions].gather(0, axes.repeat(2).expand(1, ROWS, -1))[0].float()
    inputs = sparse_inputs(
        npu(positions),
        axes=npu(axes.float()),
        cos_sin_cache=npu(table),
        qkv=npu(qkv.flatten(1)),
        index_qk=npu(index_qk.flatten(1)),
        norm_weights=(npu(weights[0]), npu(weights[1]), npu(weights[2])),
        eps=EPS,
        num_kv_heads=2,
        padded_heads=16,
    )

    def turned(heads: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        start, end = normed(heads, 1 + weight.float()).tensor_split([64], dim=-1)
        return torch.cat([rotated(start, angles), end], dim=-1)

    query = turned(qkv[:, :48:2], weights[0]).view(ROWS, 2, 12, 256)
    yield inputs.query, F.pad(query, (0, 256, 0, 4)).flatten(1, 2)
    yield inputs.gate.flatten(1, 2), qkv[:, 1:48:2].float().sigmoid()
    yield inputs.latents, torch.cat([turned(qkv[:, 48:50], weights[1]), qkv[:, 50:]], -1).flatten(1)
    yield inputs.index_query, turned(index_qk[:, :4], weights[2])
    padded_angles = F.pad(angles.view(ROWS, 2, 32), (0, 32)).flatten(1)
    yield inputs.index_states, torch.cat([index_qk[:, 4], padded_angles], dim=1)
