"""A vision tower's operators, at the published towers' sizes, and M-RoPE's positions."""

import itertools

import torch
import torch.nn.functional as F

from vllm_ascend.cli.check.probes.base import ROWS, Pairs, noise, npu, probe
from vllm_ascend.cli.check.probes.layers import rotary_inputs
from vllm_ascend.cli.check.probes.reference import rotated
from vllm_ascend.device.chips import MAX_REQUESTS
from vllm_ascend.kernels.runner.mrope_positions import offset_positions
from vllm_ascend.kernels.runner.torch_ops import merge_embeddings
from vllm_ascend.ops.vision import GridAngles, attend_within_frames, resample_grid, rotate_patches

WIDTH = 1152
HEAD = 72


@probe(
    "Tower: attention over more frames than a call takes", frames=[4] * MAX_REQUESTS + [8], heads=1
)
@probe("Tower: attention over a large picture", frames=[4100], heads=2)
@probe("Tower: attention, head size 64, fp16", size=64, dtype=torch.float16)
@probe("Tower: attention, head size 128", heads=12, size=128)
@probe("Tower: attention, head size 72")
def attention(
    frames: tuple[int, ...] = (4, 300, 132),
    heads: int = 16,
    size: int = HEAD,
    dtype: torch.dtype = torch.bfloat16,
) -> Pairs:
    qkv = 1.5 * noise(sum(frames), 3, heads, size, dtype=dtype)
    query, key, value = npu(qkv).unbind(1)
    result = attend_within_frames(query, key, value, [0, *itertools.accumulate(frames)], size**-0.5)
    parts = qkv.float().permute(1, 2, 0, 3).split(list(frames), dim=2)
    expected = [F.scaled_dot_product_attention(*part) for part in parts]
    yield result, torch.cat(expected, dim=1).transpose(0, 1)


@probe("Tower: rotary embedding")
def rotary() -> Pairs:
    positions, cos_sin_cache = rotary_inputs(HEAD)
    x = noise(2, ROWS, 16, HEAD)
    cos, sin = npu(cos_sin_cache[positions]).chunk(2, dim=-1)
    yield rotate_patches(npu(x), cos, sin), rotated(x, cos_sin_cache[positions])


@probe("Tower: interpolated positions")
def learned_positions() -> Pairs:
    from vllm.model_executor.models import qwen3_vl

    pos_embed = noise(48 * 48, WIDTH)
    grid = (2, 6, 50, 48, 2)
    result = qwen3_vl.triton_pos_embed_interpolate(npu(pos_embed), *grid, pos_embed.dtype)
    yield result, qwen3_vl.pos_embed_interpolate_native(pos_embed.float(), *grid, torch.float32)


@probe("Tower: Kimi-K3's rotary embedding", heads=12, size=128)
@probe("Tower: Kimi-K2.5's rotary embedding")
def grid_rotary(heads: int = 16, size: int = HEAD) -> Pairs:
    grids = [[1, 6, 50], [2, 30, 2]]
    places = torch.cat([torch.cartesian_prod(*map(torch.arange, grid)) for grid in grids])
    frequencies = 1e4 ** -(torch.arange(0, size, 4) / size)
    angles = (places[:, None, [2, 1]] * frequencies[:, None]).flatten(1)
    turns = torch.polar(torch.ones_like(angles), angles)
    qkv = noise(len(turns), 3 * heads * size)
    on_device = npu(qkv).chunk(3, dim=-1)
    results = GridAngles.of(grids, size, 1e4, on_device[0].device).rotate(*on_device[:2])
    for result, x in zip(results, qkv.chunk(3, dim=-1), strict=False):
        pairs = torch.view_as_complex(x.float().unflatten(1, (heads, -1, 2)))
        yield result, torch.view_as_real(pairs * turns[:, None]).flatten(1)


@probe("Tower: MiniMax-M3's rotary embedding")
def merged_grid_rotary() -> Pairs:
    heads, size = 4, 80
    grids = [[1, 6, 50], [2, 30, 2]]
    places = [
        (frame, top + row, left + column)
        for frames, rows, columns in grids
        for frame, top, left, row, column in itertools.product(
            range(frames), range(0, rows, 2), range(0, columns, 2), (0, 1), (0, 1)
        )
    ]
    frequencies = 1e4 ** -(torch.arange(13) / 13)
    angles = (torch.tensor(places)[:, :, None] * frequencies).flatten(1)
    cos_sin = torch.cat([angles.cos(), angles.sin()], dim=-1)
    qkv = noise(len(places), 3 * heads * size)
    on_device = npu(qkv).chunk(3, dim=-1)
    results = GridAngles.of_merged(grids, 2, size, 1e4, on_device[0].device).rotate(*on_device[:2])
    for result, x in zip(results, qkv.chunk(3, dim=-1), strict=False):
        x_rot, x_pass = x.float().unflatten(1, (heads, size)).tensor_split([78], dim=-1)
        yield result, torch.cat([rotated(x_rot, cos_sin), x_pass], dim=-1).flatten(1)


@probe("Tower: Kimi's resampled positions")
def resampled_positions() -> Pairs:
    table = noise(64, 64, WIDTH)
    for mode, shape in (("bicubic", (6, 90)), ("bilinear", (70, 2))):
        expected = F.interpolate(table.float().permute(2, 0, 1)[None], size=shape, mode=mode)
        yield resample_grid(npu(table), mode, shape), expected[0].flatten(1).T


@probe("Tower: pixels, layer norm, GELU, and the merge into a prompt")
def plain_operators() -> Pairs:
    pixels = torch.randint(256, (ROWS, 3, 512), dtype=torch.uint8)
    scale = torch.rand(1, 3, 1)
    yield npu(pixels) * npu(scale), pixels * scale
    x = noise(ROWS, WIDTH)
    weight, bias = noise(2, WIDTH)
    expected = F.layer_norm(x.float(), [WIDTH], weight.float(), bias.float())
    yield F.layer_norm(npu(x), [WIDTH], npu(weight), npu(bias)), expected
    for form in ("tanh", "none"):
        yield F.gelu(npu(x), approximate=form), F.gelu(x.float(), approximate=form)
    chosen = torch.arange(ROWS) % 3 == 1
    merged = merge_embeddings(npu(x), npu(-x[chosen]).split(9), chosen)
    yield merged, torch.where(chosen[:, None], -x, x)


@probe("M-RoPE: positions of text")
def text_positions() -> Pairs:
    positions = npu(torch.full((3, 310), 7))
    indices = torch.arange(1000, 1305)
    offsets = torch.tensor([-900, 0, -2000], dtype=torch.int32)
    slots = torch.tensor([2, 0, 1])
    starts = torch.tensor([0, 1, 301, 305], dtype=torch.int32)
    offset_positions(positions, npu(indices), npu(offsets), npu(slots), npu(starts))
    shifted = (indices + offsets[slots].repeat_interleave(starts.diff())).clamp(min=0)
    yield positions, F.pad(shifted, (0, 5), value=7).expand(3, -1)
