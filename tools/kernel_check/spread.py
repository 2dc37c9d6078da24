"""How the layers' kernels share their work among an A2's cores, by running the compiled code."""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, bfloat16, int32

from tools.kernel_check import work
from tools.kernel_check.step import EPS
from vllm_ascend.attention.deepseek_v4.kernels import keys, pooling, rows
from vllm_ascend.attention.dense.paired_cache_kernel import write_pairs
from vllm_ascend.attention.recurrent.kernels.convolution import TAPS, DeltaInputs, convolve
from vllm_ascend.attention.recurrent.kernels.delta_rule import recurrent_delta_rule
from vllm_ascend.attention.recurrent.kernels.gated_norm import norm_and_gate
from vllm_ascend.attention.recurrent.kernels.steps import fill_steps, new_steps
from vllm_ascend.kernels.layers import hyper_connections
from vllm_ascend.kernels.layers.sqrtsoftplus_routing import route_by_sqrtsoftplus

DECODE_TOKENS = 4
CONTEXT = 1024
# Qwen3.5-27B, split two ways.
K_HEADS = 8
V_HEADS = 24
DELTA_HEAD_DIM = 128
CHANNELS = (2 * K_HEADS + V_HEADS) * DELTA_HEAD_DIM
# DeepSeek-V4-Flash, whose attention is whole on each data-parallel rank.
V4_HEADS = 64
V4_HIDDEN_SIZE = 4096


class Batch(NamedTuple):
    """Requests that each verify three drafts, and then any chunk of a prompt."""

    decodes: int
    chunk: int = 0

    @property
    def query_lens(self) -> list[int]:
        query_lens = [DECODE_TOKENS] * self.decodes
        if self.chunk:
            query_lens.append(self.chunk)
        return query_lens

    @property
    def query_start_loc(self) -> Tensor:
        return torch.tensor([0, *itertools.accumulate(self.query_lens)], dtype=int32)

    @property
    def seq_lens(self) -> Tensor:
        # They differ, so that requests complete their groups of tokens at different steps.
        contexts = CONTEXT + torch.arange(len(self.query_lens), dtype=int32) * 37 % 128
        return contexts + self.query_start_loc.diff()


def _ones(*shape: int, dtype: torch.dtype = bfloat16) -> Tensor:
    return torch.ones(shape, dtype=dtype)


def _steps(batch: Batch) -> tuple[work.Work, Tensor]:
    num_reqs = len(batch.query_lens)
    steps = new_steps(num_reqs, torch.device("cpu"))
    decode_tokens = batch.decodes * DECODE_TOKENS
    done, _ = work.measure(
        lambda: fill_steps(
            steps,
            query_start_loc=batch.query_start_loc,
            seq_lens=batch.seq_lens,
            cu_num_logits=batch.query_start_loc.clamp(max=decode_tokens + 1),
            num_accepted_tokens=_ones(num_reqs, dtype=int32),
            num_state_slots=DECODE_TOKENS,
            block_size=1 << 20,
            max_num_blocks=DECODE_TOKENS,
        )
    )
    return done, steps


def convolution(batch: Batch, decodes_save_states: bool = True) -> work.Work:
    _, steps = _steps(batch)
    num_tokens = sum(batch.query_lens)
    block_table = _ones(len(steps), DECODE_TOKENS, dtype=int32)
    if not decodes_save_states:
        block_table[: batch.decodes] = 0  # The null block is never written.
    done, _ = work.measure(
        lambda: convolve(
            qkvz=_ones(num_tokens, CHANNELS + V_HEADS * DELTA_HEAD_DIM),
            ba=_ones(num_tokens, 2 * V_HEADS),
            conv_weight=_ones(TAPS, CHANNELS),
            a_log=torch.ones(V_HEADS),
            dt_bias=_ones(V_HEADS),
            conv_state=_ones(2, DECODE_TOKENS + 2, CHANNELS),
            steps=steps,
            block_table=block_table,
            interleaved=False,
        )
    )
    return done


def cores_that_convolve_decodes(batch: Batch, done: work.Work) -> int:
    """They are those that move less than in `done` once the decodes have no states to save."""
    (saving,) = done.launches
    (not_saving,) = convolution(batch, decodes_save_states=False).launches
    pairs = zip(saving.cores, not_saving.cores, strict=True)
    return sum(more["bytes"] > less["bytes"] for more, less in pairs)


def hybrid(batch: Batch) -> Iterator[tuple[str, work.Work]]:
    """All but the convolution."""
    done, steps = _steps(batch)
    yield "State slots", done
    num_tokens = sum(batch.query_lens)
    key = _ones(num_tokens, K_HEADS, DELTA_HEAD_DIM)
    value = _ones(num_tokens, V_HEADS, DELTA_HEAD_DIM)
    calls: dict[str, Callable[[], object]] = {
        "Delta rule": lambda: recurrent_delta_rule(
            DeltaInputs(key, key, value, gates=torch.zeros(3, num_tokens, V_HEADS)),
            ssm_state=torch.ones(2, V_HEADS, DELTA_HEAD_DIM, DELTA_HEAD_DIM),
            steps=steps[: batch.decodes],  # The chunk operator takes the rest.
            block_table=_ones(len(steps), DECODE_TOKENS, dtype=int32),
            output=torch.empty_like(value),
        ),
        "Gated norm": lambda: norm_and_gate(
            value, z=value, weight=_ones(DELTA_HEAD_DIM), eps=EPS, silu=True, steps=steps
        ),
        "Paired cache write": lambda: write_pairs(
            key=_ones(num_tokens, 512),
            value=_ones(num_tokens, 512),
            kv_cache=_ones(1, 2, num_tokens, 512),
            slot_mapping=torch.arange(num_tokens),
        ),
    }
    for name, call in calls.items():
        yield name, work.measure(call)[0]


def deepseek_v4_attention(batch: Batch) -> Iterator[tuple[str, work.Work]]:
    """A layer with an indexer, and the compressor of the other kind of layer."""
    num_tokens = sum(batch.query_lens)
    max_seq_len = int(batch.seq_lens.max())
    lens = zip(batch.seq_lens.tolist(), batch.query_lens, strict=True)
    positions = torch.cat([torch.arange(end - query_len, end) for end, query_len in lens])
    cos_sin_cache = torch.ones(max_seq_len, 64)
    block_table = _ones(len(batch.query_lens), max_seq_len, dtype=int32)
    query = _ones(num_tokens, V4_HEADS, 512)

    def paged(width: int) -> rows.Paged:
        block_size = rows.PAGE_VALUES.value // width
        slot_mapping = torch.full([num_tokens], block_size)
        return rows.Paged(_ones(2, block_size, width), slot_mapping, block_table)

    done, layout = work.measure(
        lambda: keys.lay_out(
            batch.query_start_loc,
            batch.seq_lens,
            block_tables=[block_table] * 3,
            num_tokens=num_tokens,
            max_seq_len=max_seq_len,
            sliding_window=128,
            compress_ratio=4,
        )
    )
    yield "Layout", done

    def pool(compress_ratio: int, width: int) -> None:
        pooling.pool(
            positions,
            cos_sin_cache,
            layout,
            ape=torch.ones(compress_ratio, width),
            norm_weight=_ones(512),
            eps=EPS,
            states=paged(2 * width),
            entries=paged(512),
        )

    window = paged(512)
    new_keys = rows.Keys(
        positions=positions,
        cos_sin_cache=cos_sin_cache,
        kv=_ones(num_tokens, 512),
        norm_weight=_ones(512),
        eps=EPS,
        swa_cache=window.cache,
        slot_mapping=window.slot_mapping,
    )
    calls: dict[str, Callable[[], object]] = {
        "Attention's inputs": lambda: rows.prepare_rows(
            new_keys,
            layout,
            query,
            attn_sink=torch.ones(V4_HEADS),
            states=[paged(2048), paged(512)],
            kv_score=_ones(num_tokens, 2048 + 512 + 64),
            index_query=_ones(num_tokens, 64, 128),
        ),
        "Compressor, groups of 4": lambda: pool(compress_ratio=4, width=1024),
        "Compressor, groups of 128": lambda: pool(compress_ratio=128, width=512),
        "Lists of keys": lambda: keys.list_keys(layout, _ones(num_tokens, 1, 512, dtype=int32)),
        "Inverse rotation": lambda: rows.inverse_rotate(positions, cos_sin_cache, layout, query),
    }
    for name, call in calls.items():
        yield name, work.measure(call)[0]


def deepseek_v4_layers(batch: Batch) -> Iterator[tuple[str, work.Work]]:
    num_tokens = sum(batch.query_lens)
    residual = _ones(num_tokens, 4, V4_HIDDEN_SIZE)
    mixes = torch.ones(24, num_tokens)
    hc_scale = torch.ones(3)
    hc_base = torch.ones(24)
    calls: dict[str, Callable[[], object]] = {
        "Streams collapsed": lambda: hyper_connections.collapse(
            residual, mixes, hc_scale, hc_base, rms_eps=EPS, hc_eps=EPS
        ),
        "Sinkhorn rounds": lambda: hyper_connections.balance(
            mixes,
            hc_scale,
            hc_base,
            inv_rms=torch.ones(num_tokens),
            hc_eps=EPS,
            post_mult=2.0,
            sinkhorn_iters=20,
        ),
        "Streams expanded": lambda: hyper_connections.expand(residual[:, 0], residual, mixes),
        "Routing": lambda: route_by_sqrtsoftplus(
            logits=_ones(num_tokens, 256),
            top_k=6,
            routed_scaling_factor=1.5,
            bias=torch.ones(256),
            hash_ids=None,
            is_padding=None,
        ),
    }
    for name, call in calls.items():
        yield name, work.measure(call)[0]


def cores_used(done: work.Work) -> int:
    (launch,) = done.launches
    return sum(core["bytes"] > 0 for core in launch.cores)


def imbalance(done: work.Work) -> float:
    """The busiest core's time over the mean of all 40, by the cost model."""
    (launch,) = done.launches
    times = [max(core["transfer time"], core["vector time"]) for core in launch.cores]
    return max(times) * len(times) / sum(times)


def _print(name: str, done: work.Work) -> None:
    cells = f"{cores_used(done):6}{imbalance(done):19.2f}{done.time_as_run():14.1f}"
    print(f"  {name:28}{cells}", flush=True)


def _print_title(batch: Batch) -> None:
    print(f"\n{batch!s:30} Cores  Busiest over mean  Busiest (us)")


def compare() -> None:
    for batch in (Batch(decodes=1), Batch(decodes=32, chunk=128)):
        _print_title(batch)
        _print("Convolution", convolution(batch))
        for kernels in (hybrid, deepseek_v4_attention, deepseek_v4_layers):
            for name, done in kernels(batch):
                _print(name, done)
    batch = Batch(decodes=63, chunk=2000)
    done = convolution(batch)
    _print_title(batch)
    _print("Convolution", done)
    print(f"  {'Its decodes':28}{cores_that_convolve_decodes(batch, done):6}")
