"""Fused attention in TND, with pages or without, and in BSND with a bias; and the cache write.

Limits are from op-plugin's documents and ops-transformer's tiling checks. Where those differ,
this accepts only what all allow, or what the official plugin relies on.
"""

import itertools
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vllm_ascend.sim import graphs
from vllm_ascend.sim.launch import Operator, scratch
from vllm_ascend.sim.ops.registry import require, vendor_op

UNLIMITED = 2147483647
NO_MASK, CAUSAL, BAND = 0, 3, 4
LIBRARY_WORKSPACE = 16 << 20  # CANN's own share of every attention operator's workspace.
TILE_ROWS = 128  # Of queries, counted over all the heads that a core takes at once.

_ARGUMENTS = (
    "Tensor query, Tensor key, Tensor value, *, Tensor? pse_shift=None, Tensor? atten_mask=None,"
    " SymInt[]? actual_seq_lengths=None, SymInt[]? actual_seq_lengths_kv=None,"
    " Tensor? dequant_scale1=None, Tensor? quant_scale1=None, Tensor? dequant_scale2=None,"
    " Tensor? quant_scale2=None, Tensor? quant_offset2=None, Tensor? antiquant_scale=None,"
    " Tensor? antiquant_offset=None, Tensor? key_antiquant_scale=None,"
    " Tensor? key_antiquant_offset=None, Tensor? value_antiquant_scale=None,"
    " Tensor? value_antiquant_offset=None, Tensor? block_table=None,"
    " Tensor? query_padding_size=None, Tensor? kv_padding_size=None,"
    " Tensor? key_shared_prefix=None, Tensor? value_shared_prefix=None,"
    " SymInt[]? actual_shared_prefix_len=None, Tensor? query_rope=None, Tensor? key_rope=None,"
    " Tensor? key_rope_antiquant_scale=None, int num_heads=1, float scale=1.0,"
    ' int pre_tokens=2147483647, int next_tokens=2147483647, str input_layout="BSH",'
    " int num_key_value_heads=0, int sparse_mode=0, int inner_precise=0, int block_size=0,"
    " int antiquant_mode=0, int key_antiquant_mode=0, int value_antiquant_mode=0,"
    " bool softmax_lse_flag=False"
)


def attention_dtypes() -> tuple[torch.dtype, ...]:
    """The one relaxation of the hardware's rules: fp32, so that tests can compare exactly."""
    exact = os.environ.get("VLLM_ASCEND_SIM_TEST_FP32") == "1"
    if exact:
        return torch.float16, torch.bfloat16, torch.float32
    return torch.float16, torch.bfloat16


def cube_cores() -> int:
    return torch.npu.get_device_properties().vector_core_num // 2


def largest_workspace(size: int, dtype: torch.dtype) -> Tensor:
    """The wheel allocates an element of the query's 16-bit dtype for each byte that CANN asks.

    See FusedInferAttentionScoreKernelNpuOpApi.cpp.
    """
    return scratch(2 * size).view(dtype)


def attend(
    query: Tensor,
    caches: tuple[Tensor, Tensor],
    blocks: Tensor,
    kv_len: int,
    scale: float,
    reach: tuple[int, int],
    bias: Tensor | None = None,
    lse: Tensor | None = None,
) -> Tensor:
    """Attention for one request.

    A row sees `reach` keys before and after its own. A row that sees none is NaN. `bias` is
    (heads, rows, keys). `lse` is (rows, heads, 1), and gets the log-sum-exp of each row's scores.
    """
    num_blocks, block_size = caches[0].shape[:2]
    query_len, _, head_size = query.shape
    before, after = reach
    first_key = max(0, kv_len - query_len - before)  # Earlier blocks may have been given away.
    num_keys = kv_len - first_key
    first_block, offset = divmod(first_key, block_size)
    block_ids = blocks.tolist()[first_block : math.ceil(kv_len / block_size)]
    require(min(block_ids) >= 0 and max(block_ids) < num_blocks, "block ids are inside the cache")

    def gather(cache: Tensor) -> Tensor:
        # A single block is read in place, which saves a copy.
        entries = cache[block_ids[0]] if len(block_ids) == 1 else cache[block_ids].flatten(0, 1)
        return entries[offset : offset + num_keys].float().view(num_keys, -1, head_size)

    key, value = map(gather, caches)
    num_kv_heads = key.shape[1]
    grouped_query = query.float().view(query_len, num_kv_heads, -1, head_size).permute(1, 2, 0, 3)
    scores = grouped_query @ key.permute(1, 2, 0)[:, None] * scale
    if bias is not None:
        scores += bias[..., first_key:kv_len].unflatten(0, (num_kv_heads, -1))
    if before < kv_len or after < query_len - 1:
        query_positions = torch.arange(kv_len - query_len, kv_len)
        ahead = torch.arange(first_key, kv_len) - query_positions[:, None]
        scores.masked_fill_((ahead > after) | (ahead < -before), -torch.inf)
    if lse is not None:
        lse.copy_(scores.logsumexp(-1, keepdim=True).flatten(0, 1).transpose(0, 1))
    attn_output = scores.softmax(-1) @ value.transpose(0, 1)[:, None]
    return attn_output.permute(2, 0, 1, 3).flatten(1, 2)


def _requests(
    key: Tensor, value: Tensor, block_table: Tensor | None, kv_lens: list[int]
) -> Iterator[tuple[tuple[Tensor, Tensor], Tensor, int]]:
    """Each one's caches, blocks and length. Without a table, its own rows are its one block."""
    if block_table is not None:
        yield from zip(itertools.repeat((key, value)), block_table, kv_lens)
        return
    for start, end in itertools.pairwise([0, *kv_lens]):
        only_block = torch.zeros(1, dtype=torch.int32, device="cpu")
        yield (key[None, start:end], value[None, start:end]), only_block, end - start


@dataclass
class _Call:
    query: Tensor
    key: Tensor
    value: Tensor
    atten_mask: Tensor | None = None
    block_table: Tensor | None = None
    actual_seq_lengths: list[int] | None = None
    actual_seq_lengths_kv: list[int] | None = None
    num_heads: int = 1
    num_key_value_heads: int = 0
    scale: float = 1.0
    pre_tokens: int = UNLIMITED
    next_tokens: int = UNLIMITED
    input_layout: str = "BSH"
    sparse_mode: int = 0
    block_size: int = 0
    pse_shift: Tensor | None = None
    softmax_lse_flag: bool = False

    def __post_init__(self) -> None:
        if self.input_layout != "TND":
            raise NotImplementedError("The software NPU's attention is TND, or BSND with a bias.")
        require(self.pse_shift is None, "TND takes no pse_shift")
        self._check_tensors()
        self._check_lengths()
        self._check_mask()
        if self.block_table is None:
            self._check_without_pages()
        else:
            self._check_pages(self.block_table)

    def _check_tensors(self) -> None:
        query, key, value = self.query, self.key, self.value
        require(query.dtype == key.dtype == value.dtype, "Q, K and V have one dtype")
        require(query.dtype in attention_dtypes(), "Q, K and V are fp16 or bf16")
        require(all(t.is_contiguous() for t in (query, key, value)), "Q, K and V are contiguous")
        require(query.dim() == 3 and query.shape[1] == self.num_heads, "the query is (T, N, D)")
        # The paged TND kernel's own limit (fused_infer_attention_score_tiling.cpp).
        require(query.shape[2] <= 256, "the head size is at most 256")
        # The documents let 0 mean num_heads, but flash_attention_infer_tiling.h divides by it.
        require(self.num_key_value_heads > 0, "num_key_value_heads is given")
        group_size, remainder = divmod(self.num_heads, self.num_key_value_heads)
        require(self.num_heads <= 256, "there are at most 256 heads")
        require(
            remainder == 0 and group_size <= 64,
            "each KV head serves a whole number of heads, up to 64",
        )

    @property
    def _query_lens(self) -> list[int]:
        spans = itertools.pairwise([0, *(self.actual_seq_lengths or [])])
        return [end - start for start, end in spans]

    def _check_lengths(self) -> None:
        ends = self.actual_seq_lengths or []
        kv_lens = self.actual_seq_lengths_kv or []
        require(0 < len(ends) <= 4096, "there are 1 to 4096 query lengths")
        require(ends[0] > 0 and ends == sorted(ends), "query lengths are cumulative, without a 0")
        require(ends[-1] == len(self.query), f"the last query length is T: {ends[-1]} is not")
        require(len(kv_lens) == len(ends), "each request has one KV length")

    def _check_without_pages(self) -> None:
        ends = self.actual_seq_lengths_kv or []
        head_size = self.query.shape[2]
        require(head_size in (64, 128, 192), "without pages, the head size is 64, 128 or 192")
        shape = (ends[-1], self.num_key_value_heads, head_size)
        require(
            self.key.shape == self.value.shape == shape, "K and V are (the last KV length, N, D)"
        )
        require(ends[0] > 0 and ends == sorted(ends), "without pages, KV lengths are cumulative")

    def _check_pages(self, block_table: Tensor) -> None:
        key, value = self.key, self.value
        kv_lens = self.actual_seq_lengths_kv or []
        require(self.block_size in (128, 256, 384, 512), "the block size is 128, 256, 384 or 512")
        page = (self.block_size, self.num_key_value_heads * self.query.shape[2])
        require(key.shape == value.shape and key.shape[1:] == page, "caches are (blocks, size, H)")
        require(
            block_table.dtype == torch.int32 and block_table.dim() == 2,
            "the block table is 2-D int32",
        )
        require(len(block_table) == len(kv_lens), "each request has one row in the block table")
        capacity = block_table.shape[1] * self.block_size
        require(min(kv_lens) >= 0 and max(kv_lens) <= capacity, "KV lengths fit the block table")
        # Beyond this a card reads other blocks, without a word (fused_block_mmad_qk.hpp).
        require(key.numel() <= 2**32, "offsets into a cache fit 32 bits")
        if self._splits_keys():
            # flash_attention_infer_tiling.h gives a tile an even number of heads. It counts a
            # last, smaller tile as a whole one, and so runs out of cores before it does of keys.
            group_size = self.num_heads // self.num_key_value_heads
            fits = all(TILE_ROWS // length // 2 * 2 >= group_size for length in self._query_lens)
            require(fits, "when cores share a request's keys, one tile holds a KV head's queries")

    def _splits_keys(self) -> bool:
        """Whether CANN picks flash decoding (fused_infer_attention_score_tiling.cpp)."""
        if self.block_table is None or self.sparse_mode == BAND:
            return False
        query_lens = self._query_lens
        max_kv_len = max(self.actual_seq_lengths_kv or [0])
        group_size = self.num_heads // self.num_key_value_heads
        query_len_limit = min(16, TILE_ROWS // group_size)
        if min(query_lens) == 0 or max(query_lens) > query_len_limit or max_kv_len < 1024:
            return False
        num_cores = cube_cores()
        num_tasks = len(query_lens) * self.num_key_value_heads
        busy_share = 0.8 if max_kv_len >= 512 * num_cores else 0.4
        return num_tasks <= busy_share * num_cores

    def _check_mask(self) -> None:
        mask = self.atten_mask
        require(self.sparse_mode in (NO_MASK, CAUSAL, BAND), "sparse_mode is 0, 3 or 4")
        require((mask is None) == (self.sparse_mode == NO_MASK), "modes 3 and 4 alone take a mask")
        if mask is not None:
            require(mask.shape == (2048, 2048), "the mask is the (2048, 2048) template")
            require(mask.dtype in (torch.int8, torch.uint8, torch.bool), "the mask is 8-bit")

    def workspace_bytes(self, any_lengths: bool = False) -> int:
        """Each cube core's tiles, and the results of split keys.

        See fused_infer_attention_score_tiling.cpp and flash_attention_infer_tiling.h.
        """
        size = LIBRARY_WORKSPACE + cube_cores() * TILE_ROWS * 512 * 48
        partial_results = 2 * cube_cores() * TILE_ROWS * (self.query.shape[2] + 1) * 4
        if any_lengths:
            return size + partial_results * self.num_heads
        return size + partial_results if self._splits_keys() else size

    @property
    def lse_shape(self) -> tuple[int, ...]:
        return (len(self.query), self.num_heads, 1) if self.softmax_lse_flag else (0,)

    def launch(self, output: Tensor, lse: Tensor, workspace: Tensor | None) -> None:
        if self.softmax_lse_flag:
            is_fit = lse.shape == self.lse_shape and lse.dtype == torch.float32
            require(is_fit, "the log-sum-exp is fp32, with one value for each row and head")
        if workspace is None:
            workspace = scratch(self.workspace_bytes())
        require(workspace.nbytes >= self.workspace_bytes(), "the workspace suits these lengths")
        # The task must not keep the device tensors in `self` alive, so it gets copies of these.
        ends = self.actual_seq_lengths or []
        kv_lens = self.actual_seq_lengths_kv or []
        scale = self.scale
        reach = {
            NO_MASK: (UNLIMITED, UNLIMITED),
            CAUSAL: (UNLIMITED, 0),
            BAND: (self.pre_tokens, self.next_tokens),
        }[self.sparse_mode]

        def compute(
            output: Tensor,
            query: Tensor,
            key: Tensor,
            value: Tensor,
            block_table: Tensor | None,
            mask: Tensor | None,
            bias: Tensor | None,
            lse: Tensor | None,
            _workspace: Tensor,
        ) -> None:
            if bias is not None:
                # On a card an infinite bias gave NaN (llama.cpp-omni #89).
                bias = bias.masked_fill(bias.isinf(), torch.nan)
                output = output.flatten(0, 1)
            if mask is not None:
                require(mask[1, :3].tolist() == [0, 0, 1], "the mask is 1 above the diagonal")
            spans = itertools.pairwise([0, *ends])
            requests = _requests(key, value, block_table, kv_lens)
            for index, (span, request) in enumerate(zip(spans, requests, strict=False)):
                rows = slice(*span)
                caches, blocks, kv_len = request
                rows_lse = None
                if lse is not None:
                    rows_lse = lse[rows] if bias is None else lse[index].transpose(0, 1)
                    rows_lse.fill_(torch.nan)
                if kv_len == 0 or rows.start == rows.stop:
                    output[rows] = torch.nan  # No source says what such rows hold.
                    continue
                rows_bias = None if bias is None else bias[index]
                output[rows] = attend(
                    query[rows], caches, blocks, kv_len, scale, reach, bias=rows_bias, lse=rows_lse
                )

        Operator("fused_infer_attention_score", compute)(
            output,
            self.query,
            self.key,
            self.value,
            self.block_table,
            self.atten_mask,
            self.pse_shift,
            lse if self.softmax_lse_flag else None,
            workspace,
        )


class _BiasedCall(_Call):
    """Paged BSND with `pse_shift`. Once checked, its query is held as TND's would be."""

    def __post_init__(self) -> None:
        if self.pse_shift is None or self.block_table is None or self.actual_seq_lengths:
            raise NotImplementedError("BSND is modelled with pages, a bias and whole requests.")
        require(self.query.dim() == 4 and self.query.is_contiguous(), "the query is (B, S, N, D)")
        num_reqs, query_len = self.query.shape[:2]
        self.query = self.query.flatten(0, 1)
        self.actual_seq_lengths = list(range(query_len, len(self.query) + 1, query_len))
        self._check_tensors()
        self._check_lengths()
        self._check_pages(self.block_table)
        # On a card, a mask beside the bias or one bias for all requests gave wrong results without
        # a word (vllm-ascend #15503).
        require(self.atten_mask is None and self.sparse_mode == NO_MASK, "a bias takes no mask")
        bias = self.pse_shift
        has_rows = bias.dim() == 4 and bias.shape[:3] == (num_reqs, self.num_heads, query_len)
        require(has_rows and bias.is_contiguous(), "pse_shift is a contiguous (B, N, S, keys)")
        # Some of CANN's tilings drop any other bias, and report nothing.
        require(bias.dtype == self.query.dtype, "pse_shift has the query's dtype")
        capacity = self.block_table.shape[1] * self.block_size
        require(bias.shape[3] >= capacity, "pse_shift covers every key of the block table")
        require(self.query.shape[2] % 16 == 0, "with a bias, the head size is a multiple of 16")
        # No card has shown whether the scale or the bias comes first.
        require(self.scale == 1, "with a bias, the query is scaled beforehand")

    def _splits_keys(self) -> bool:
        return False  # The rule is that of TND's tiling.

    def workspace_bytes(self, any_lengths: bool = False) -> int:
        """The most that fia_tiling_nonquant.cpp asks."""
        head_size = self.query.shape[2]
        products = 512 * 512 * 6 + 512 * head_size * 8
        partial_results = 512 * (head_size + 16) * 4
        return LIBRARY_WORKSPACE + 2 * cube_cores() * (products + partial_results)

    @property
    def lse_shape(self) -> tuple[int, ...]:
        assert self.pse_shift is not None
        return (*self.pse_shift.shape[:3], 1) if self.softmax_lse_flag else (0,)


def _call(query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> _Call:
    form = _BiasedCall if options.get("input_layout") == "BSND" else _Call
    return form(query, key, value, **options)


def _latent_call(query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Any:
    """With ropes it is the second version's absorbed form, under other names.

    Both pages give the same limits, and both reach one function of
    aclnn_fused_infer_attention_score_inner.cpp, where only strided caches tell them apart.
    """
    from vllm_ascend.sim.ops import latent  # That module builds on this one.

    names = {
        "actual_seq_lengths": "actual_seq_qlen",
        "actual_seq_lengths_kv": "actual_seq_kvlen",
        "num_heads": "num_query_heads",
        "scale": "softmax_scale",
        "softmax_lse_flag": "return_softmax_lse",
    }
    renamed = {names.get(name, name): option for name, option in options.items()}
    return latent._Call(query, key, value, **renamed)


@vendor_op(f"npu_fused_infer_attention_score({_ARGUMENTS}) -> (Tensor, Tensor)")
def fused_attention(
    query: Tensor, key: Tensor, value: Tensor, **options: Any
) -> tuple[Tensor, Tensor]:
    output = torch.empty_like(query)
    call = _call(query, key, value, options)
    lse = query.new_empty(call.lse_shape, dtype=torch.float32)
    call.launch(output, lse, None)
    return output, lse


@vendor_op(
    f"npu_fused_infer_attention_score.out({_ARGUMENTS}, Tensor? workspace=None, Tensor[] out)"
    " -> (Tensor, Tensor)"
)
def fused_attention_out(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    out: list[Tensor],
    workspace: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    output, lse = out
    require(output.shape == query.shape and output.dtype == query.dtype, "out is like the query")
    if "query_rope" in options:
        _latent_call(query, key, value, options).launch(output, lse, workspace)
    else:
        _call(query, key, value, options).launch(output, lse, workspace)
    return output, lse


def update_in_graph(
    stream: torch.Stream,
    handle: graphs.TaskGroup,
    event: graphs.ExternalEvent,
    *inputs: Tensor,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """The wheel's `_npu_fused_infer_attention_score_out_graph`, by its Graph.cpp.

    As there, the operator goes to the current stream, whatever `stream` is.
    """
    torch.npu.graph_task_update_begin(stream, handle)
    results = torch.ops.npu.npu_fused_infer_attention_score.out(*inputs, **options)
    torch.npu.graph_task_update_end(stream)
    event.record(stream)
    return results


@vendor_op(f"_npu_fused_infer_attention_score_get_max_workspace({_ARGUMENTS}) -> Tensor")
def max_workspace(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
    if "query_rope" in options:
        size = _latent_call(query, key, value, options).workspace_bytes(any_lengths=True)
    else:
        size = _call(query, key, value, options).workspace_bytes(any_lengths=True)
    return largest_workspace(size, query.dtype)


@vendor_op(
    "npu_scatter_pa_kv_cache(Tensor key, Tensor value, Tensor(a!) key_cache,"
    " Tensor(b!) value_cache, Tensor slot_mapping, *, Tensor? compress_lens=None,"
    " Tensor? compress_seq_offsets=None, Tensor? seq_lens=None, str? cache_mode='PA_NZ') -> ()"
)
def scatter_kv_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    *,
    cache_mode: str = "PA_NZ",
) -> None:
    tensors = (key, value, key_cache, value_cache)
    require(cache_mode == "Norm", "a plain cache takes cache_mode='Norm'")
    require(len({t.dtype for t in tensors}) == 1, "K, V and the caches have one dtype")
    require(all(t.is_contiguous() for t in tensors), "K, V and the caches are contiguous")
    require(key.dim() == 3 and key_cache.shape[2:] == key.shape[1:], "K is (T, Nkv, D)")
    require(slot_mapping.dtype in (torch.int32, torch.int64), "slots are int32 or int64")
    require(slot_mapping.shape == key.shape[:1] == value.shape[:1], "each row has one slot")
    Operator("scatter_pa_kv_cache", _scatter)(*tensors, slot_mapping)


def _scatter(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slot_mapping: Tensor
) -> None:
    kept = slot_mapping >= 0  # scatter_pa_kv_cache_normal.h skips negative slots.
    slots = slot_mapping[kept].long()
    slot_list = slots.tolist()
    num_slots = key_cache.shape[0] * key_cache.shape[1]
    require(len(set(slot_list)) == len(slot_list), "slots are unique")
    require(max(slot_list, default=0) < num_slots, "slots are inside the cache")
    key_cache.flatten(0, 1)[slots] = key[kept]
    value_cache.flatten(0, 1)[slots] = value[kept]
