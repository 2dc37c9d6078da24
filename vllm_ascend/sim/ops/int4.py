"""The grouped product's forms for int4 weights, which torch_npu takes eight to an int32.

Limits and workspaces are from ops-transformer's aclnn_grouped_matmul.cpp and
grouped_matmul_tiling.cpp. The first of those only warns of a wrong shape or dtype beside int8 rows,
and the kernel then reads what it expects.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from vllm_ascend.sim.launch import scratch
from vllm_ascend.sim.layout import NZ, layout_of
from vllm_ascend.sim.ops import int8
from vllm_ascend.sim.ops.registry import launch, require

CUBE_CORES = 24
SYSTEM_WORKSPACE = 16 << 20


def _unpacked(matrix: Tensor) -> Tensor:
    """The first value is in the lowest bits (op-plugin's ConvertWeightToINT4PackKernelNpuOpApi)."""
    pairs = matrix.view(torch.int8)
    return torch.stack([pairs << 4 >> 4, pairs >> 4], dim=-1).flatten(1)


def _groups(group_list: Tensor, num_rows: int) -> Iterator[tuple[int, slice]]:
    """Each expert that has rows, with those rows."""
    require(group_list.sum() <= num_rows, "the groups fit the rows")
    start = 0
    for expert, count in enumerate(group_list.tolist()):
        if count:
            yield expert, slice(start, start + count)
        start += count


def _sizes(experts: Tensor) -> tuple[int, int, int]:
    num_experts, depth, num_words = experts.shape
    require(experts.is_contiguous(), "an int4 weight is not transposed")
    require(8 * num_words < 65536, "N < 65536")
    return num_experts, depth, 8 * num_words


def with_int8_rows(
    rows: Tensor, experts: Tensor, group_list: Tensor, dtype: torch.dtype, vectors: list[Tensor]
) -> list[Tensor]:
    """`vectors` are per_token_scale, scale and bias."""
    num_experts, depth, width = _sizes(experts)
    # Without a bias the operator would first expand every expert to int8.
    require(len(vectors) == 3, "int8 rows have a per_token_scale, a scale and a bias")
    row_scales, scales, biases = vectors
    require(dtype in int8.HALVES, "the output is fp16 or bf16")
    require(depth % 64 == 0 and depth <= 18432, "K is a multiple of 64, and at most 18432")
    require(layout_of(experts) != NZ or width % 64 == 0, "N of an NZ weight is a multiple of 64")
    require(int8.has(row_scales, rows.shape[:1], torch.float32), "per_token_scale is fp32 (M,)")
    require(int8.has(scales, (num_experts, 1, width), torch.int64), "scale is int64 (E, 1, N)")
    require(int8.has(biases, (num_experts, width), torch.float32), "bias is fp32 (E, N)")

    def shapes(rows: Tensor, *_: Tensor) -> list[Tensor]:
        return [rows.new_empty(len(rows), width, dtype=dtype)]

    def compute(
        rows: Tensor,
        experts: Tensor,
        group_list: Tensor,
        row_scales: Tensor,
        scales: Tensor,
        biases: Tensor,
        _workspace: Tensor,
    ) -> list[Tensor]:
        """As grouped_matmul_antiquant_a8w4_msd_pre.h and grouped_matmul_antiquant_a8w4_msd.h."""
        result = row_scales.new_full((len(rows), width), torch.nan)
        for expert, own in _groups(group_list, len(rows)):
            matrix, scale = _unpacked(experts[expert]), int8.scale_in_bits(scales[expert])
            halves = rows[own] >> 4, (rows[own] & 0x0F) - 8
            high, low = ((int8.product(half, matrix) * scale).half().float() for half in halves)
            result[own] = (16 * high + low + biases[expert]) * row_scales[own, None]
            rows[own] = 127  # The kernel keeps the two halves where the row was.
        return [result.to(dtype)]

    workspace = scratch(SYSTEM_WORKSPACE + 4 * CUBE_CORES * 256 * 128 * 4 * 8)
    arguments = rows, experts, group_list, row_scales, scales, biases, workspace
    return launch("grouped_matmul", compute, *arguments, shapes=shapes)


def with_float_rows(
    rows: Tensor, experts: Tensor, group_list: Tensor, antiquant_scale: list[Tensor]
) -> list[Tensor]:
    num_experts, depth, width = _sizes(experts)
    require(rows.dtype in int8.HALVES, "x is fp16 or bf16")
    require(layout_of(experts) != NZ, "beside float rows an int4 weight is ND")
    require(len(antiquant_scale) == 1, "float rows have an antiquant_scale")
    (scales,) = antiquant_scale
    require(scales.dtype == rows.dtype and scales.is_contiguous(), "antiquant_scale is like x")
    require(
        scales.dim() == 3 and scales.shape[::2] == (num_experts, width),
        "antiquant_scale is (E, G, N)",
    )
    require(depth % scales.shape[1] == 0, "G divides K")

    def shapes(rows: Tensor, *_: Tensor) -> list[Tensor]:
        return [rows.new_empty(len(rows), width)]

    def compute(
        rows: Tensor, experts: Tensor, group_list: Tensor, scales: Tensor, _workspace: Tensor
    ) -> list[Tensor]:
        result = rows.new_full((len(rows), width), torch.nan)
        for expert, own in _groups(group_list, len(rows)):
            by_group = _unpacked(experts[expert]).view(scales.shape[1], -1, width)
            expanded = (by_group * scales[expert, :, None]).flatten(0, 1)  # In the rows' dtype.
            result[own] = rows[own].float() @ expanded.float()
        return [result]

    # The workspace holds every expanded matrix, unless two at a time keep the cores busy.
    num_blocks = math.ceil(len(rows) / num_experts / 128) * math.ceil(width / 256)
    is_busy = num_blocks * (2 if rows.dtype == torch.bfloat16 else 1) >= int(0.4 * CUBE_CORES)
    num_expanded = 2 if is_busy and depth * 256 * CUBE_CORES >= 5 << 20 else num_experts
    workspace = scratch(SYSTEM_WORKSPACE + num_expanded * depth * width * 2)
    arguments = rows, experts, group_list, scales, workspace
    return launch("grouped_matmul", compute, *arguments, shapes=shapes)
