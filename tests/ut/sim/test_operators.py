import itertools

import pytest
import torch
import torch_npu

from vllm_ascend.attention.dense import limits
from vllm_ascend.sim.launch import scratch

BF16 = torch.bfloat16


@pytest.fixture
def roomy_device():
    capacity = torch.npu.mem_get_info()[1]
    torch.ops.npu_sim.set_capacity(32 << 30)
    yield
    torch.ops.npu_sim.set_capacity(capacity)


def npu(*shape, dtype=BF16):
    return torch.randn(shape).to("npu", dtype)


def ints(values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device="npu")


def template(dtype=torch.int8):
    return torch.ones(2048, 2048).triu(1).to("npu", dtype)


def attention(**changes):
    arguments = dict(
        query=npu(3, 2, 64),
        key=npu(2, 128, 64),
        value=npu(2, 128, 64),
        block_table=ints([[0], [1]]),
        actual_seq_lengths=[1, 3],
        actual_seq_lengths_kv=[5, 9],
        num_heads=2,
        num_key_value_heads=1,
        input_layout="TND",
        block_size=128,
    )
    return torch_npu.npu_fused_infer_attention_score(**arguments | changes)[0]


def all_of(dtype, head=64, block=128):
    cache = npu(2, block, head, dtype=dtype)
    return dict(query=npu(3, 2, head, dtype=dtype), key=cache, value=cache, block_size=block)


@pytest.mark.parametrize(
    ("rule", "changes"),
    [
        ("last query length is T", lambda: dict(actual_seq_lengths=[1, 2])),
        ("cumulative", lambda: dict(actual_seq_lengths=[0, 3])),
        ("cumulative", lambda: dict(actual_seq_lengths=[4, 3])),
        ("1 to 4096", lambda: dict(actual_seq_lengths=[3] * 4097)),
        ("one KV length", lambda: dict(actual_seq_lengths_kv=[5])),
        ("one row in the block table", lambda: dict(block_table=ints([[0]]))),
        ("fit the block table", lambda: dict(actual_seq_lengths_kv=[5, 129])),
        ("inside the cache", lambda: dict(block_table=ints([[0], [2]]))),
        ("2-D int32", lambda: dict(block_table=ints([[0], [1]], torch.int64))),
        ("same device", lambda: dict(block_table=ints([[0], [1]]).cpu())),
        ("fp16 or bf16", lambda: all_of(torch.float32)),
        ("one dtype", lambda: dict(query=npu(3, 2, 64, dtype=torch.float16))),
        ("contiguous", lambda: dict(key=npu(2, 128, 128)[..., :64])),
        ("head size", lambda: all_of(BF16, head=512)),
        ("block size", lambda: all_of(BF16, block=16)),
        ("up to 64", lambda: dict(query=npu(3, 65, 64), num_heads=65)),
        ("at most 256", lambda: dict(query=npu(3, 257, 64), num_heads=257)),
        ("num_key_value_heads is given", lambda: dict(num_key_value_heads=0)),
        ("alone take a mask", lambda: dict(sparse_mode=3)),
        ("alone take a mask", lambda: dict(atten_mask=template())),
        ("template", lambda: dict(sparse_mode=3, atten_mask=template()[:9, :9])),
        ("8-bit", lambda: dict(sparse_mode=3, atten_mask=template(BF16))),
        ("above the diagonal", lambda: dict(sparse_mode=3, atten_mask=1 - template())),
    ],
)
def test_attention_enforces(rule, changes):
    assert attention().isfinite().all()
    with pytest.raises(RuntimeError, match=rule):
        attention(**changes())


def test_a_workspace_must_suit_the_lengths():
    query = npu(1, 2, 64)
    cache = npu(1, 128, 64)
    options = dict(num_heads=2, num_key_value_heads=1, input_layout="TND", block_size=128)
    options.update(block_table=ints([[0] * 8]), actual_seq_lengths=[1])

    def attend(keys, workspace):
        torch.npu.reset_peak_memory_stats()
        out = [torch.empty_like(query), query.new_empty(0, dtype=torch.float32)]
        torch_npu.npu_fused_infer_attention_score.out(
            query, cache, cache, **options, actual_seq_lengths_kv=[keys], out=out, **workspace
        )
        return torch.npu.max_memory_allocated() - torch.npu.memory_allocated()

    most = torch_npu._npu_fused_infer_attention_score_get_max_workspace(
        query, cache, cache, **options, actual_seq_lengths_kv=[1]
    )
    short = attend(1023, {})
    long = attend(1024, {})
    assert short == (16 + 20 * 3) << 20 and short < long <= most.numel()
    small = most[: short // 2]
    assert attend(1024, {"workspace": most}) == attend(1023, {"workspace": small}) == 0
    with pytest.raises(RuntimeError, match="workspace suits these lengths"):
        attend(1024, {"workspace": small})


def test_a_cache_must_be_within_32_bit_offsets(roomy_device):
    def cache_of(blocks):
        cache = scratch(blocks * 128 * 64 * 2).view(BF16).view(blocks, 128, 64)
        cache[:2] = 1
        return dict(key=cache, value=cache)

    assert attention(**cache_of(2**32 // (128 * 64))).isfinite().all()
    with pytest.raises(RuntimeError, match="fit 32 bits"):
        attention(**cache_of(2**32 // (128 * 64) + 1))


def test_flash_decoding_takes_no_partial_tile_of_heads():
    cache = npu(1, 128, 64)
    table = ints([[0] * 8])

    def fails(heads, rows, keys=1024):
        try:
            torch_npu._npu_fused_infer_attention_score_get_max_workspace(
                torch.empty(rows, heads, 64, dtype=BF16, device="npu"),
                cache,
                cache,
                block_table=table,
                actual_seq_lengths=[rows],
                actual_seq_lengths_kv=[keys],
                num_heads=heads,
                num_key_value_heads=1,
                input_layout="TND",
                block_size=128,
            )
        except RuntimeError as error:
            assert "one tile holds" in str(error)
            return True
        return False

    pairs = [pair for pair in itertools.product(range(1, 65), range(1, 18)) if fails(*pair)]
    assert pairs == [(9, 13), (9, 14), (11, 11), (21, 6), (25, 5)]
    assert {heads for heads, _ in pairs} == set(limits.MISTILED_GROUPS)
    assert not fails(9, 13, keys=1023)


@pytest.mark.parametrize("far", ["key", "key_rope"])
def test_a_latent_cache_must_start_near_its_storage(far):
    def attend(**offsets):
        owners = tuple(
            npu(3, 1, 1, 128, size)[offsets.get(name, 0)]
            for name, size in (("key", 512), ("key_rope", 64))
        )
        key, key_rope = map(torch_npu._C._weak_ref_tensor, owners)  # It keeps the offset.
        return torch_npu.npu_fused_infer_attention_score_v2(
            npu(1, 1, 512),
            key,
            key,
            query_rope=npu(1, 1, 64),
            key_rope=key_rope,
            block_table=ints([[0]]),
            actual_seq_qlen=[1],
            actual_seq_kvlen=[5],
            num_key_value_heads=1,
            input_layout="TND",
            block_size=128,
        )[0]

    assert attend(**{far: 1}).shape == (1, 1, 512)
    with pytest.raises(RuntimeError, match="storage offset is at most its own size"):
        attend(**{far: 2})


def test_fp32_attention_is_the_one_relaxation(monkeypatch):
    monkeypatch.setenv("VLLM_ASCEND_SIM_TEST_FP32", "1")
    assert attention(**all_of(torch.float32)).dtype == torch.float32


def test_rows_that_see_no_key_are_nan():
    assert attention(actual_seq_lengths_kv=[0, 9])[0].isnan().all()
    rows = attention(actual_seq_lengths_kv=[5, 1], sparse_mode=3, atten_mask=template())
    assert rows.isnan().all(-1).all(-1).tolist() == [False, True, False]


def scatter(slots, key=None, **options):
    key = npu(2, 1, 64) if key is None else key
    keys = torch.zeros(1, 128, 1, 64, dtype=BF16, device="npu")
    torch_npu.npu_scatter_pa_kv_cache(key, key, keys, keys.clone(), ints(slots), **options)
    return keys


def test_the_cache_write_skips_negative_slots():
    assert scatter([-1, 7], cache_mode="Norm").any(-1).flatten().nonzero().tolist() == [[7]]


def matmul(groups, **options):
    return torch_npu.npu_grouped_matmul([npu(4, 8)], [npu(2, 8, 8)], group_list=groups, **options)


GROUPED = dict(split_item=2, group_type=0)


@pytest.mark.parametrize(
    ("rule", "call"),
    [
        ("cache_mode='Norm'", lambda: scatter([0, 1])),
        ("unique", lambda: scatter([1, 1], cache_mode="Norm")),
        ("inside the cache", lambda: scatter([0, 128], cache_mode="Norm")),
        ("one slot", lambda: scatter([0], cache_mode="Norm")),
        ("contiguous", lambda: scatter([0, 1], npu(2, 2, 64)[:, :1], cache_mode="Norm")),
        ("one dtype", lambda: scatter([0, 1], npu(2, 1, 64).half(), cache_mode="Norm")),
        ("2 to 8 dimensions", lambda: torch_npu.npu_rms_norm(npu(8), npu(8))),
        ("dtype or fp32", lambda: torch_npu.npu_rms_norm(npu(2, 8), npu(8).half())),
        ("one dtype", lambda: torch_npu.npu_add_rms_norm(npu(2, 8), npu(2, 8), npu(8).float())),
        ("not empty", lambda: torch_npu.npu_add_rms_norm(npu(0, 8), npu(0, 8), npu(8))),
        ("even", lambda: torch_npu.npu_swiglu(npu(2, 7))),
        ("contiguous", lambda: torch_npu.npu_swiglu(npu(2, 16)[:, :8])),
        ("not empty", lambda: torch_npu.npu_swiglu(npu(0, 8))),
        ("k is 1 to", lambda: torch_npu.npu_moe_gating_top_k_softmax_v2(npu(2, 4), k=5)),
        ("int32", lambda: torch_npu.npu_moe_init_routing_v2(npu(1, 8), ints([[0]], torch.int64))),
        ("group_type=0", lambda: matmul(ints([2, 4], torch.int64), split_item=2)),
        ("int64", lambda: matmul(ints([2, 4]), **GROUPED)),
        ("same device", lambda: matmul(torch.tensor([2, 4]), **GROUPED)),
        ("fit the rows", lambda: matmul(ints([2, 5], torch.int64), **GROUPED)),
        ("unique", lambda: torch_npu.npu_moe_token_unpermute(npu(2, 8), ints([1, 1]), npu(1, 2))),
        ("range", lambda: torch_npu.npu_moe_token_unpermute(npu(2, 8), ints([-1, 1]), npu(1, 2))),
    ],
)
def test_operators_enforce(rule, call):
    with pytest.raises(RuntimeError, match=rule):
        call()


def test_rows_past_the_last_group_stay_unwritten():
    (rows,) = matmul(ints([1, 3], torch.int64), **GROUPED)
    assert rows.isnan().all(-1).tolist() == [False, False, False, True]


def test_flash_attention_needs_a_schedule_for_these_lengths():
    import flash_attn_npu_3 as flash

    options = dict(cache_seqlens=ints([5]), cu_seqlens_q=ints([0, 2]), max_seqlen_q=2, causal=True)
    sizes = dict(max_seqlen_k=128, num_heads_q=1, num_heads_kv=1, headdim=64, page_size=128)
    schedule = flash.get_scheduler_metadata(1, **sizes, **options)

    def attend(**changes):
        cache = npu(1, 128, 1, 64)
        arguments = options | {"scheduler_metadata": schedule} | changes
        return flash.flash_attn_with_kvcache(
            npu(3, 1, 64), cache, cache, page_table=ints([[0]]), **arguments
        )

    assert attend().isnan().any(-1).flatten().tolist() == [False, False, True]
    with pytest.raises(ValueError, match="other arguments"):
        attend(causal=False)
    with pytest.raises(RuntimeError, match="these lengths"):
        attend(cache_seqlens=ints([6]))
    with pytest.raises(RuntimeError, match="107030"), torch.npu.graph(torch.npu.NPUGraph()):
        flash.get_scheduler_metadata(1, **sizes, **options)
