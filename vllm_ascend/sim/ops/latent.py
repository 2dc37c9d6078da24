"""The second fused attention operator in its two latent forms, and the product by head.

Limits are from the wheel's documents and op-plugin's pages. Where those differ, this accepts
only what both allow.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vllm_ascend.sim.launch import Operator, scratch
from vllm_ascend.sim.ops.attention import (
    BAND,
    CAUSAL,
    LIBRARY_WORKSPACE,
    NO_MASK,
    UNLIMITED,
    attention_dtypes,
    cube_cores,
)
from vllm_ascend.sim.ops.registry import FLOATS, launch, require, vendor_op

LATENT, ROPE = 512, 64
HEAD_COUNTS = (1, 2, 4, 8, 16, 32, 64, 128)

_ARGUMENTS = (
    "Tensor query, Tensor key, Tensor value, *, Tensor? query_rope=None, Tensor? key_rope=None,"
    " Tensor? pse_shift=None, Tensor? atten_mask=None, SymInt[]? actual_seq_qlen=None,"
    " SymInt[]? actual_seq_kvlen=None, Tensor? block_table=None, Tensor? dequant_scale_query=None,"
    " Tensor? dequant_scale_key=None, Tensor? dequant_offset_key=None,"
    " Tensor? dequant_scale_value=None, Tensor? dequant_offset_value=None,"
    " Tensor? dequant_scale_key_rope=None, Tensor? quant_scale_out=None,"
    " Tensor? quant_offset_out=None, Tensor? quant_scale_p=None, Tensor? learnable_sink=None,"
    " int num_query_heads=1, int num_key_value_heads=0, float softmax_scale=1.0,"
    ' int pre_tokens=2147483647, int next_tokens=2147483647, str input_layout="BSH",'
    " int sparse_mode=0, int block_size=0, int query_quant_mode=0, int key_quant_mode=0,"
    " int value_quant_mode=0, int inner_precise=0, bool return_softmax_lse=False,"
    " int? query_dtype=None, int? key_dtype=None, int? value_dtype=None,"
    " int? query_rope_dtype=None, int? key_rope_dtype=None, int? key_shared_prefix_dtype=None,"
    " int? value_shared_prefix_dtype=None, int? dequant_scale_query_dtype=None,"
    " int? dequant_scale_key_dtype=None, int? dequant_scale_value_dtype=None,"
    " int? dequant_scale_key_rope_dtype=None, int? out_dtype=None"
)


def paged(cache: Tensor, blocks: Tensor, length: int) -> Tensor:
    """A request's first `length` entries, of a cache with one head."""
    pages = cache.view(len(cache), -1, cache.shape[-1])
    block_size = pages.shape[1]
    require(length <= len(blocks) * block_size, "KV lengths fit the block table")
    block_ids = blocks.tolist()[: math.ceil(length / block_size)]
    require(all(0 <= block < len(cache) for block in block_ids), "block ids are inside the cache")
    return pages[block_ids].flatten(0, 1)[:length].float()


def hidden_keys(rows: int, keys: int, before: int = UNLIMITED, after: int = 0) -> Tensor:
    """The keys that a causal mask or a band hides. It is aligned on the last row and last key."""
    ahead = torch.arange(keys) - torch.arange(keys - rows, keys)[:, None]
    return (ahead > after) | (ahead < -before)


def attend(
    query: Tensor, key: Tensor, value: Tensor, scale: float, reach: tuple[int, int] | None
) -> tuple[Tensor, Tensor]:
    """The output and log-sum-exp of one request, whose inputs are (tokens, heads, head size)."""
    scores = query.float().transpose(0, 1) @ key.float().permute(1, 2, 0) * scale
    if reach is not None:
        scores.masked_fill_(hidden_keys(len(query), len(key), *reach), -torch.inf)
    output = scores.softmax(-1) @ value.float().transpose(0, 1)
    return output.transpose(0, 1), scores.logsumexp(-1).T[..., None]


@dataclass
class _Call:
    query: Tensor
    key: Tensor
    value: Tensor
    query_rope: Tensor | None = None
    key_rope: Tensor | None = None
    atten_mask: Tensor | None = None
    block_table: Tensor | None = None
    actual_seq_qlen: list[int] | None = None
    actual_seq_kvlen: list[int] | None = None
    num_query_heads: int = 1
    num_key_value_heads: int = 0
    softmax_scale: float = 1.0
    input_layout: str = "BSH"
    sparse_mode: int = 0
    pre_tokens: int = UNLIMITED
    next_tokens: int = UNLIMITED
    block_size: int = 0
    return_softmax_lse: bool = False

    def __post_init__(self) -> None:
        if self.input_layout != "TND" or (self.block_table is None) != (self.query_rope is None):
            raise NotImplementedError("The software NPU's second attention is latent and TND only.")
        self.ends = self.actual_seq_qlen or []
        self.kv_lens = self.actual_seq_kvlen or []
        self.query_lens = [end - start for start, end in itertools.pairwise([0, *self.ends])]
        self._check_tensors()
        self._check_lengths()
        self._check_mask()
        if self.block_table is None:
            self._check_expanded()
        else:
            self._check_absorbed(self.block_table)

    def _check_tensors(self) -> None:
        query = self.query
        inputs = (query, self.key, self.value, self.query_rope, self.key_rope)
        given = [tensor for tensor in inputs if tensor is not None]
        require({t.dtype for t in given} == {query.dtype}, "Q, K, V and their ropes have one dtype")
        require(query.dtype in attention_dtypes(), "Q, K and V are fp16 or bf16")
        require(all(t.is_contiguous() for t in given), "Q, K, V and their ropes are contiguous")
        require(query.dim() == 3 and query.shape[1] == self.num_query_heads, "Q is (T, N, D)")

    def _check_lengths(self) -> None:
        require(0 < len(self.ends) <= 4096, "there are 1 to 4096 query lengths")
        require(len(self.kv_lens) == len(self.ends), "each request has one KV length")
        require(
            min(self.query_lens) > 0 and self.ends[-1] == len(self.query),
            "query lengths add up to T",
        )

    def _check_mask(self) -> None:
        mask = self.atten_mask
        # With pages CANN takes a band (fia_tiling_nonquant_mla.cpp), as the official plugin does.
        # Mode 9 looks like a free mask, but CANN skips keys above its diagonal whatever it holds
        # (fia_kernel_nonquant_mla.h), and the first version's page lacks it.
        modes = (NO_MASK, CAUSAL) if self.block_table is None else (NO_MASK, CAUSAL, BAND)
        require(self.sparse_mode in modes, "sparse_mode is 0 or 3, or with pages 4")
        require((mask is None) == (self.sparse_mode == NO_MASK), "modes 3 and 4 alone take a mask")
        require(mask is None or mask.shape == (2048, 2048), "the mask is the (2048, 2048) template")

    def _check_absorbed(self, block_table: Tensor) -> None:
        query, key = self.query, self.key
        block_size = self.block_size
        require(query.shape[2] == LATENT, "with ropes and pages, the head size is 512")
        require(self.num_query_heads in HEAD_COUNTS, "the heads are a power of two, up to 128")
        require(self.num_key_value_heads == 1, "there is one KV head")
        require(
            block_size % 16 == 0 and 0 < block_size <= 1024,
            "the block size is a multiple of 16, to 1024",
        )
        require(
            key.shape[1:] == (1, block_size, LATENT), "the cache is (blocks, 1, block size, 512)"
        )
        require(key.data_ptr() == self.value.data_ptr(), "the value is the key")
        for rope, nope in ((self.query_rope, query), (self.key_rope, key)):
            require(rope is not None and rope.shape == (*nope.shape[:-1], ROPE), "ropes are 64")
        # The API shrinks a cache's recorded storage to the cache, keeps its offset, and then checks
        # one against the other (aclnn_fused_infer_attention_score_inner.cpp, op_executor.cpp).
        caches = (cache for cache in (key, self.value, self.key_rope) if cache is not None)
        near = all(cache.storage_offset() <= cache.numel() for cache in caches)
        require(near, "a cache's storage offset is at most its own size")
        require(max(self.query_lens) <= 16, "a request has 1 to 16 rows")
        require(
            block_table.dtype == torch.int32 and block_table.dim() == 2,
            "the block table is 2-D int32",
        )
        require(len(block_table) == len(self.ends), "each request has one row in the block table")
        capacity = block_table.shape[1] * block_size
        require(max(self.kv_lens) <= capacity, "KV lengths fit the block table")

    def _check_expanded(self) -> None:
        num_heads = self.num_query_heads
        num_keys = len(self.key)
        require(self.query.dtype != torch.float16, "without pages, TND takes bf16")
        require(self.num_key_value_heads == num_heads, "each head has its own keys")
        require(
            self.query.shape[2] == 192 and self.key.shape[1:] == (num_heads, 192), "Q and K are 192"
        )
        require(self.value.shape == (num_keys, num_heads, 128), "V is 128")
        ascending = all(start < end for start, end in itertools.pairwise([0, *self.kv_lens]))
        require(ascending and self.kv_lens[-1] == num_keys, "KV lengths add up to T")

    def workspace_bytes(self, any_lengths: bool = False) -> int:
        """Two tiles of the most rows for each core, and the results of split keys."""
        head_size = self.query.shape[2]
        if self.block_table is None:  # See fia_tiling_nonquant.cpp.
            tile_rows = 512
            row_bytes = 512 * 6 + head_size * 8
        else:  # See fia_tiling_nonquant_mla.cpp.
            tile_rows = 256
            row_bytes = 512 * 6 + head_size * 8 + 8
        if any_lengths or max(self.kv_lens) >= 1024:
            row_bytes += (head_size + 16) * 4
        return LIBRARY_WORKSPACE + cube_cores() * 2 * tile_rows * row_bytes

    def outputs(self) -> tuple[Tensor, Tensor]:
        num_tokens, num_heads, _ = self.query.shape
        lse_shape = (num_tokens, num_heads, 1) if self.return_softmax_lse else (0,)
        lse = self.query.new_empty(lse_shape, dtype=torch.float32)
        return self.query.new_empty(num_tokens, num_heads, self.value.shape[-1]), lse

    def launch(self, output: Tensor, lse: Tensor, workspace: Tensor | None) -> None:
        if workspace is None:
            workspace = scratch(self.workspace_bytes())
        require(workspace.nbytes >= self.workspace_bytes(), "the workspace suits these lengths")
        # The first version's page denies the absorbed form a log-sum-exp. CANN's tiling has no such
        # check, and the official plugin's mla_cp.py takes one, with several rows and no mask.
        lse_shape = (*self.query.shape[:2], 1) if self.return_softmax_lse else (0,)
        require(
            lse.shape == lse_shape and lse.dtype == torch.float32 and lse.is_contiguous(),
            "the log-sum-exp is (T, N, 1) in fp32 if it is asked for, and otherwise empty",
        )
        # The task must not keep the device tensors in `self` alive, so it gets copies of these.
        ends = self.ends
        kv_lens = self.kv_lens
        scale = self.softmax_scale
        reach = {
            NO_MASK: None,
            CAUSAL: (UNLIMITED, 0),
            BAND: (self.pre_tokens, self.next_tokens),
        }[self.sparse_mode]

        def compute(
            output: Tensor,
            lse: Tensor,
            query: Tensor,
            key: Tensor,
            value: Tensor,
            query_rope: Tensor | None,
            key_rope: Tensor | None,
            block_table: Tensor | None,
            mask: Tensor | None,
            _workspace: Tensor,
        ) -> None:
            if mask is not None:
                require(mask[1, :3].tolist() == [0, 0, 1], "the mask is 1 above the diagonal")
            if block_table is not None:
                query = torch.cat([query, query_rope], dim=-1)
            for index, (start, end) in enumerate(itertools.pairwise([0, *ends])):
                if block_table is None:  # Without pages, the KV lengths are cumulative.
                    span = slice(kv_lens[index - 1] if index else 0, kv_lens[index])
                    keys, values = key[span], value[span]
                else:
                    values = paged(key, block_table[index], kv_lens[index])[:, None]
                    k_pe = paged(key_rope, block_table[index], kv_lens[index])[:, None]
                    keys = torch.cat([values, k_pe], dim=-1)
                attn_output, attn_lse = attend(query[start:end], keys, values, scale, reach)
                # No page says what the rows of a request without keys hold, and without a mask
                # the kernel leaves their log-sum-exp unwritten (fia_kernel_nonquant_mla.h).
                output[start:end] = attn_output if len(keys) else torch.nan
                if lse.numel():
                    lse[start:end] = attn_lse if len(keys) else torch.nan

        Operator("fused_infer_attention_score_v2", compute)(
            output,
            lse,
            self.query,
            self.key,
            self.value,
            self.query_rope,
            self.key_rope,
            self.block_table,
            self.atten_mask,
            workspace,
        )


@vendor_op(f"npu_fused_infer_attention_score_v2({_ARGUMENTS}) -> (Tensor, Tensor)")
def fused_attention(
    query: Tensor, key: Tensor, value: Tensor, **options: Any
) -> tuple[Tensor, Tensor]:
    call = _Call(query, key, value, **options)
    output, lse = call.outputs()
    call.launch(output, lse, None)
    return output, lse


@vendor_op(
    "npu_transpose_batchmatmul(Tensor input, Tensor weight, *, Tensor? bias=None,"
    " Tensor? scale=None, int[]? perm_x1=None, int[]? perm_x2=None, int[]? perm_y=None,"
    " int? batch_split_factor=1) -> Tensor"
)
def transpose_batchmatmul(
    input: Tensor,
    weight: Tensor,
    *,
    perm_x1: Sequence[int] = (0, 1, 2),
    perm_y: Sequence[int] = (1, 0, 2),
) -> Tensor:
    require(input.dim() == weight.dim() == 3, "both operands are 3-D")
    require(input.dtype == weight.dtype and input.dtype in FLOATS, "both have one float dtype")
    require(tuple(perm_x1) in ((0, 1, 2), (1, 0, 2)), "perm_x1 swaps the first two axes or none")
    require(tuple(perm_y) == (1, 0, 2), "perm_y is (1, 0, 2)")
    batch, depth, width = weight.shape
    require(input.permute(perm_x1).shape[::2] == (batch, depth), "B and K agree")
    require(depth % 16 == width % 16 == 0, "16 divides K and N")
    row_stride = depth * batch if perm_x1[0] else depth
    require(row_stride < 65536, "K, times B if transposed, is below 65536")

    def compute(input: Tensor, weight: Tensor) -> Tensor:
        product = input.permute(perm_x1).float() @ weight.float()
        return product.transpose(0, 1).to(input.dtype).contiguous()

    return launch("transpose_batchmatmul", compute, input, weight)
