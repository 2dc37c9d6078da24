"""The translation to C, against PyTorch."""

import pytest
import torch
import triton
import triton.language as tl

from vllm_ascend.sim import trace
from vllm_ascend.sim.launch import scratch


@triton.jit
def mixed(x_ptr, out_ptr, counts_ptr, rows, N: tl.constexpr):
    row = tl.program_id(0)
    if row >= rows:
        return
    columns = tl.arange(0, N)
    x = tl.load(x_ptr + row * N + columns)
    best, where = tl.max(x, 0, return_indices=True)
    a = x
    b = tl.exp(x - best)
    for _ in range(3):
        a, b = b, a + b
    steps = 0
    while where > 0:
        where //= 2
        steps += 1
    even, odd = tl.split(tl.reshape(tl.cumsum(a, 0), (N // 2, 2)))
    pairs = tl.trans(tl.join(odd, even))
    if steps > 2:
        pairs -= tl.sum(pairs, 1)[:, None]
    tl.store(out_ptr + row * N + columns, tl.reshape(pairs, (N,)))
    tl.atomic_add(counts_ptr + steps, 1)


@triton.jit
def product(left_ptr, right_ptr, out_ptr, PRECISION: tl.constexpr = None):
    rows, depth, columns = tl.arange(0, 16), tl.arange(0, 64), tl.arange(0, 32)
    left = tl.load(left_ptr + rows[:, None] * 64 + depth[None, :])
    right = tl.load(right_ptr + columns[:, None] * 64 + depth[None, :])
    out_ptrs = out_ptr + rows[:, None] * 32 + columns[None, :]
    total = tl.dot(left, tl.trans(right), tl.load(out_ptrs), input_precision=PRECISION)
    tl.store(out_ptrs, total)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_a_matrix_product_sums_in_fp32(dtype):
    left, right, addend = torch.randn(16, 64), torch.randn(32, 64), torch.randn(16, 32)
    left, right, out = left.to(dtype), right.to(dtype), addend.to("npu")
    product[(1,)](left.to("npu"), right.to("npu"), out)
    expected = addend + left.float() @ right.float().T
    torch.testing.assert_close(out.cpu(), expected, atol=1e-4, rtol=0)


def test_a_matrix_product_has_no_tf32():
    operands = [torch.zeros(32, 64, device="npu") for _ in range(3)]
    with pytest.raises(triton.CompilationError, match="input_precision must be one of"):
        product[(1,)](*operands, "tf32")


def test_control_flow_reductions_and_shapes():
    x = torch.randn(40, 16)
    out = torch.empty(40, 16, device="npu")
    counts = torch.zeros(5, dtype=torch.int32, device="npu")
    mixed[(44,)](x.to("npu"), out, counts, 40, 16)

    best, where = x.max(1, keepdim=True)
    sums = (x + 2 * (x - best).exp()).cumsum(1)
    pairs = torch.stack([sums[:, 1::2], sums[:, ::2]], dim=1)
    steps = torch.tensor([int(index).bit_length() for index in where])
    pairs -= (steps > 2)[:, None, None] * pairs.sum(2, keepdim=True)
    torch.testing.assert_close(out.cpu(), pairs.flatten(1), atol=1e-4, rtol=1e-5)
    assert counts.tolist() == steps.bincount(minlength=5).tolist()


@triton.jit
def convert(x_ptr, out_ptr, N: tl.constexpr):
    tl.store(out_ptr + tl.arange(0, N), tl.load(x_ptr + tl.arange(0, N)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.int32])
def test_conversions_round_as_pytorch_does(dtype):
    x = torch.randn(1024) * 100
    out = torch.empty(1024, dtype=dtype, device="npu")
    convert[(1,)](x.to("npu"), out, 1024)
    assert torch.equal(out.cpu(), x.to(dtype))


@triton.jit
def integers(x_ptr, out_ptr, N: tl.constexpr):
    at = tl.arange(0, N)
    x = tl.load(x_ptr + at)
    unsigned = x.to(tl.uint32)
    tl.store(out_ptr + at, x >> 3)
    tl.store(out_ptr + N + at, unsigned >> 3)
    tl.store(out_ptr + 2 * N + at, x // 7)
    tl.store(out_ptr + 3 * N + at, tl.umulhi(unsigned, unsigned))
    tl.store(out_ptr + 4 * N + at, unsigned * 40503)


def test_signed_and_unsigned_arithmetic():
    x = torch.randint(-(2**31), 2**31, (64,), dtype=torch.int32)
    out = torch.empty(5, 64, dtype=torch.int64, device="npu")
    integers[(1,)](x.to("npu"), out, 64)
    for n, results in zip(x.tolist(), out.T.tolist(), strict=True):
        u = n % 2**32
        assert results == [n >> 3, u >> 3, int(n / 7), u * u >> 32, u * 40503 % 2**32]


def test_what_a_card_would_not_survive():
    x = torch.ones(8, device="npu")
    with pytest.raises(RuntimeError, match="outside every NPU allocation"):
        convert[(1,)](x, x, 16)
    with pytest.raises(ValueError, match="CPU tensor"):
        convert[(1,)](x.cpu(), x, 8)
    with pytest.raises(ValueError, match="negative"):
        convert[(-1, -1)](x, x, 8)
    with pytest.raises(RuntimeError, match="fp64"):
        convert[(1,)](x, torch.empty(8, dtype=torch.float64, device="npu"), 8)


@pytest.mark.parametrize("grid", [(0,), (3, 0), (3, 2, 0)])
def test_an_empty_grid_is_skipped(grid):
    x = torch.ones(8, device="npu")
    out = torch.zeros(8, device="npu")
    with trace.record() as events:
        convert[lambda _: grid](x, out, 8)
    assert not [event for event in events if event.kind == "launch"]
    assert out.tolist() == [0] * 8


@pytest.mark.parametrize("keyword", ["launch_pdl", "maxnreg", "waves_per_eu"])
def test_other_vendors_launch_keywords_are_refused(keyword):
    x = torch.ones(8, device="npu")
    convert[(1,)](x, x, 8, num_warps=8, num_stages=2)
    with pytest.raises(KeyError, match=f"{keyword} was specified but unrecognised"):
        convert[(1,)](x, x, 8, **{keyword: False})


@triton.jit
def extremes(x_ptr, values_ptr, indices_ptr, ROWS: tl.constexpr, N: tl.constexpr):
    rows = tl.arange(0, ROWS)
    x = tl.load(x_ptr + rows[:, None] * N + tl.arange(0, N))
    tl.store(values_ptr + rows, tl.max(x, 1))
    tl.store(values_ptr + ROWS + rows, tl.min(x, 1))
    tl.store(indices_ptr + rows, tl.argmax(x, 1))
    tl.store(indices_ptr + ROWS + rows, tl.argmin(x, 1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_extremes_treat_nan_as_huaweis_compiled_code_does(dtype):
    nan = torch.nan
    inf = torch.inf
    x = torch.tensor([[nan, nan, nan, nan], [1, nan, 3, nan], [nan, 2, 1, 3], [2, 3, 3, 2]])
    values = torch.empty(2, 4, device="npu")
    indices = torch.empty(2, 4, dtype=torch.int32, device="npu")
    extremes[(1,)](x.to(dtype).to("npu"), values, indices, 4, 4)
    assert values.tolist() == [[-inf, 3, 3, 3], [inf, 1, 1, 2]]
    assert indices.tolist() == [[0, 1, 0, 1], [0, 1, 0, 0]]


@triton.jit(do_not_specialize=["row", "stride"])
def read_row(table_ptr, out_ptr, row, stride, OFFSET: tl.constexpr):
    tl.store(out_ptr, tl.load(table_ptr + row.to(OFFSET) * stride))


def test_an_int32_offset_wraps():
    table = scratch(2**31 + 1)
    out = torch.zeros(1, dtype=torch.uint8, device="npu")
    table[:1] = 1
    table[-1:] = 2
    read_row[(1,)](table, out, 2, 2**30, tl.int64)
    assert out.item() == 2
    with pytest.raises(RuntimeError, match="outside every NPU allocation"):
        read_row[(1,)](table, out, 2, 2**30, tl.int32)
    read_row[(1,)](table, out, 4, 2**30, tl.int32)  # All the way round, to the first row.
    assert out.item() == 1


@triton.jit
def row_or_zeros(x_ptr, row, rows, N: tl.constexpr):
    if row >= rows:
        return tl.zeros((N,), tl.float32), 0
    return tl.load(x_ptr + row * N + tl.arange(0, N)), 1


@triton.jit
def add_neighbours(x_ptr, out_ptr, rows, N: tl.constexpr):
    for row in range(rows):
        near, has_near = row_or_zeros(x_ptr, row + 1, rows, N)
        far, has_far = row_or_zeros(x_ptr, row + 2, rows, N)
        tl.store(out_ptr + row * N + tl.arange(0, N), near + 2 * far + has_near + has_far)


def test_a_function_that_returns_early_inside_a_loop():
    x = torch.randn(5, 8)
    out = torch.empty(5, 8, device="npu")
    compiled = add_neighbours[(1,)](x.to("npu"), out, 5, 8)
    assert "tt.call" in compiled.asm["ttir"]
    expected = torch.zeros(5, 8)
    expected[:-1] += x[1:] + 1
    expected[:-2] += 2 * x[2:] + 1
    torch.testing.assert_close(out.cpu(), expected)
