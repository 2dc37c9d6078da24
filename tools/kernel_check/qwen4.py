"""The launches of Qwen4's own layers, at the sizes of Qwen3.8-Flash-Next."""

import torch
from torch import bfloat16, float16, float32, int8, int32, int64
from vllm.models.qwen4_exp.xpu.ops.hc import hc_gate_mix, hc_silu

from tools.kernel_check.hybrids import MAX_BLOCKS, PAGES, STATE_SLOTS
from tools.kernel_check.step import EPS, META, MODEL_LEN, REQUESTS, TOKENS, VOCAB, tensor
from vllm_ascend.attention.ngram.convolution_kernel import add_convolved
from vllm_ascend.attention.ngram.kind import MAX_STREAM_WIDTH
from vllm_ascend.attention.ngram.table_kernels import fill_ngrams, look_up_ngrams, new_ngrams
from vllm_ascend.attention.recurrent.kernels.steps import new_steps
from vllm_ascend.kernels.layers.streams import combine_and_norm, gate_by_keys
from vllm_ascend.models.qwen4.inputs_kernel import sparse_inputs

WIDTH = 2560
STREAMS = 4
LOW_RANK = 320
TABLE_ROWS = 320_001_536


def launch_all() -> None:
    _attention(num_heads=24, num_kv_heads=2, padded_heads=16, dtype=bfloat16)
    _attention(num_heads=3, num_kv_heads=1, padded_heads=4, dtype=float16)  # On 8 ranks.
    _streams(WIDTH, bfloat16)
    _streams(MAX_STREAM_WIDTH, float16)
    _ngrams()


def _attention(num_heads: int, num_kv_heads: int, padded_heads: int, dtype: torch.dtype) -> None:
    sparse_inputs(
        positions=tensor(int64, 3, TOKENS),
        axes=tensor(float32, 32),
        cos_sin_cache=tensor(dtype, MODEL_LEN, 64),
        qkv=tensor(dtype, TOKENS, 2 * (num_heads + num_kv_heads) * 256),
        index_qk=tensor(dtype, TOKENS, 5 * 128),
        norm_weights=(tensor(dtype, 256), tensor(dtype, 256), tensor(dtype, 128)),
        eps=EPS,
        num_kv_heads=num_kv_heads,
        padded_heads=padded_heads,
    )


def _streams(width: int, dtype: torch.dtype) -> None:
    streams, output = tensor(dtype, TOKENS, STREAMS * width), tensor(dtype, TOKENS, width)
    weight = tensor(dtype, STREAMS * width)
    lowrank, injection, _ = tensor(dtype, TOKENS, LOW_RANK + 16).split([LOW_RANK, STREAMS, 12], 1)
    combine_and_norm(streams, STREAMS, output, injection, weight, EPS)
    combine_and_norm(streams, STREAMS, output, None, weight, EPS)
    combine_and_norm(streams, STREAMS, norm_weight=weight, eps=EPS)
    combine_and_norm(streams, STREAMS, output, injection)
    hc_silu(lowrank, STREAMS)
    hc_gate_mix(streams, streams, STREAMS)
    key, value = tensor(dtype, TOKENS, (STREAMS + 1) * width).tensor_split([STREAMS * width], 1)
    gate_by_keys(key, value, streams, weight, weight, weight, EPS)


def _ngrams() -> None:
    ngrams = new_ngrams(TOKENS, META)
    fill_ngrams(
        ngrams,
        input_ids=tensor(int32, TOKENS),
        query_start_loc=tensor(int32, REQUESTS + 1),
        idx_mapping=tensor(int32, REQUESTS),
        num_computed_tokens=tensor(int32, REQUESTS),
        all_token_ids=tensor(int32, REQUESTS, MODEL_LEN),
        ngram_size=3,
        eos_token_id=VOCAB - 1,
    )
    hashes = tensor(int64, 3), tensor(int64, 16), tensor(int64, 16)
    for dtype, scales in [(bfloat16, None), (int8, tensor(float32, TABLE_ROWS // 2, 5))]:
        table = tensor(dtype, TABLE_ROWS // 2, 160)
        look_up_ngrams(ngrams, *hashes, table, scales, first_row=TABLE_ROWS // 2, dtype=bfloat16)
    streams = tensor(bfloat16, TOKENS, STREAMS * WIDTH)
    for residual in (streams, None):
        add_convolved(
            streams,
            conv_weight=tensor(bfloat16, 4, STREAMS * WIDTH),
            dilation=3,
            output=streams,
            residual=residual,
            conv_state=tensor(bfloat16, PAGES, 8 + STATE_SLOTS, STREAMS * WIDTH),
            steps=new_steps(REQUESTS, META),
            block_table=tensor(int32, REQUESTS, MAX_BLOCKS),
        )
