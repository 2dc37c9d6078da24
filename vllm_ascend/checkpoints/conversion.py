"""Joins each FP8 or FP4 matrix of a release to its scales, as the tensors stream in.

The tensors themselves tell which matrices are quantised, since releases' lists of the others are
often incomplete. The parts of a matrix may come in any order, and from different files.
"""

import re
from enum import Enum, auto

import torch
from torch import Tensor
from vllm.utils.math_utils import cdiv

from vllm_ascend.checkpoints import Weights, minifloats
from vllm_ascend.checkpoints.deferred import DeferredWeight
from vllm_ascend.checkpoints.minifloats import BY_TENSOR, FP8, Block, ScaledMatrix
from vllm_ascend.checkpoints.releases import Release


class Role(Enum):
    MATRIX = auto()
    SCALES = auto()
    FACTOR = auto()
    DIVISOR = auto()


ROLES = {
    "weight": Role.MATRIX,
    "weight_packed": Role.MATRIX,
    "weight_scale": Role.SCALES,
    "weight_scale_inv": Role.SCALES,  # Despite its name, it multiplies too.
    "weight_scale_2": Role.FACTOR,
    "weight_global_scale": Role.DIVISOR,
}
# A converted layer has no use for these. An int8 layer beside it may have.
CALIBRATION = (
    "activation_scale",
    "input_amax",
    "input_global_scale",
    "input_scale",
    "input_zero_point",
    "original_shape",
    "output_scale",
    "weight_zero_point",
)
CACHE_SCALE = re.compile(r"\.([qkv]|kv|prob)_(scale|zero_point)$|_proj\.[kv]_bias$")
# All of a layer's experts in one tensor, which has no ".weight", or one of its companions.
FUSED_EXPERTS = re.compile(r"(.*\.experts\.(?:gate_up|down)_proj)(?:_(\w+))?")
# Inkling's name for the same, and its own for ModelOpt's companions.
STACKED_EXPERTS = re.compile(r"(.*\.experts\.w(?:13|2)_weight)(?:\.(\w+))?")
STACKED_PARTS = {
    None: "weight",
    "scale": "weight_scale",
    "scale2": "weight_scale_2",
}
# The shards of an n-gram table share one scale, which lies beside them.
TABLE_SHARD = re.compile(r"((.*\.ngram_embedding)(?:\.shard_\d+)?)\.weight")
TABLE_SCALE = re.compile(r"(.*\.ngram_embedding)\.(weight_scale(?:_2)?)")

Parts = dict[Role | str, tuple[str, Tensor]]  # Each tensor comes with its full name.


class Conversion:
    """One pass over a checkpoint.

    A faulty matrix is left out and noted, since the model may have no need of it.
    """

    def __init__(self, release: Release) -> None:
        self.faults: dict[str, str] = {}  # A sentence, by the name of the tensor.
        self._release = release
        self._roles = dict(ROLES)
        self._code_dtypes = {FP8, *minifloats.FP4_PAIRS}
        if release.is_deepseek_v4:
            self._roles["scale"] = Role.SCALES
        else:
            self._code_dtypes.remove(torch.int8)

    def tensors(self, weights: Weights) -> Weights:
        """Gives the checkpoint as if it had never been quantised to FP8 or FP4."""
        waiting: dict[str, Parts] = {}
        matrix_dtypes: dict[str, torch.dtype] = {}
        for name, tensor in _with_a_scale_for_each_shard(weights):
            if CACHE_SCALE.search(name):
                continue
            layer, part = _split(name)
            if part not in self._roles and part not in CALIBRATION:
                yield name, tensor
                continue
            role = self._roles.get(part, part)
            waiting.setdefault(layer, {})[role] = name, tensor
            if role is Role.MATRIX:
                matrix_dtypes[layer] = tensor.dtype
            if layer not in matrix_dtypes:
                continue
            if matrix_dtypes[layer] not in self._code_dtypes:
                yield from self._as_saved(waiting.pop(layer), matrix_dtypes[layer])
            elif _lack(waiting[layer]) is None:
                yield from self._converted(waiting.pop(layer))
        for parts in waiting.values():
            if names := [parts[role][0] for role in Role if role in parts]:
                self.faults[names[0]] = f"{names[0]} comes without {_lack(parts)}."

    def _as_saved(self, parts: Parts, dtype: torch.dtype) -> Weights:
        for role, (name, tensor) in parts.items():
            if role is Role.MATRIX or not dtype.is_floating_point:
                yield name, tensor
            elif isinstance(role, Role):
                self.faults[name] = f"{name} belongs to a matrix of {dtype}, not E4M3 or FP4."

    def _converted(self, parts: Parts) -> Weights:
        name, codes = parts[Role.MATRIX]
        try:
            matrix = self._scaled_matrix(codes, parts)
        except ValueError as fault:
            self.faults[name] = str(fault)
        else:
            yield name.removesuffix("_packed"), DeferredWeight(matrix)

    def _scaled_matrix(self, codes: Tensor, parts: Parts) -> ScaledMatrix:
        if codes.ndim < 2:
            raise ValueError(f"{parts[Role.MATRIX][0]} holds {codes.dtype}, but is no matrix.")
        *experts, num_rows, num_columns = minifloats.shape_of(codes)
        name, scales = parts[Role.SCALES]
        blocks = {}
        is_fp8_table = codes.dtype == FP8 and TABLE_SHARD.fullmatch(parts[Role.MATRIX][0])
        for rows, columns in (BY_TENSOR,) if is_fp8_table else self._possible_blocks(codes, scales):
            block = rows or num_rows, columns or num_columns
            blocks[(*experts, cdiv(num_rows, block[0]), cdiv(num_columns, block[1]))] = block
        scales = _shaped(name, scales, list(blocks))

        def for_each_matrix(role: Role) -> Tensor | None:
            if role not in parts:
                return None
            name, scale = parts[role]
            shape = (*experts, 1, 1)
            return _shaped(name, scale, [shape, (1,)]).expand(shape)

        return ScaledMatrix(
            codes=codes,
            scales=scales,
            block=blocks[scales.shape],
            factor=for_each_matrix(Role.FACTOR),
            divisor=for_each_matrix(Role.DIVISOR),
        )

    def _possible_blocks(self, codes: Tensor, scales: Tensor) -> tuple[Block, ...]:
        if codes.dtype == FP8:
            # A release that names only FP4 may have kept some layers of an FP8 original.
            return self._release.fp8_blocks or ((128, 128),)
        is_mx = scales.dtype in minifloats.EXPONENTS
        return ((1, minifloats.MXFP4_GROUP if is_mx else minifloats.NVFP4_GROUP),)


def _with_a_scale_for_each_shard(weights: Weights) -> Weights:
    scales: dict[str, tuple[str, Tensor]] = {}
    unscaled_shards: dict[str, list[str]] = {}
    for name, tensor in weights:
        if scale := TABLE_SCALE.fullmatch(name):
            table = scale[1]
            scales[table] = scale[2], tensor
        else:
            yield name, tensor
            if not (shard := TABLE_SHARD.fullmatch(name)):
                continue
            table = shard[2]
            unscaled_shards.setdefault(table, []).append(shard[1])
        if table in scales:
            part, scale_tensor = scales[table]
            for layer in unscaled_shards.pop(table, ()):
                yield f"{layer}.{part}", scale_tensor


def _split(name: str) -> tuple[str, str]:
    """The layer's name, and the tensor's within it."""
    if fused := FUSED_EXPERTS.fullmatch(name):
        part = fused[2] or "weight"
        return fused[1], f"weight_{part}" if part.startswith("scale") else part
    if stacked := STACKED_EXPERTS.fullmatch(name):
        return stacked[1], STACKED_PARTS.get(stacked[2], stacked[2])
    layer, _, part = name.rpartition(".")
    return layer, part


def _lack(parts: Parts) -> str | None:
    if Role.MATRIX not in parts:
        return "its matrix"
    if Role.SCALES not in parts:
        return "its scales"
    codes, scales = parts[Role.MATRIX][1], parts[Role.SCALES][1]
    is_nvfp4 = codes.dtype != FP8 and scales.dtype not in minifloats.EXPONENTS
    if is_nvfp4 and Role.FACTOR not in parts and Role.DIVISOR not in parts:
        return "its weight_scale_2 or weight_global_scale"
    return None


def _shaped(name: str, scales: Tensor, shapes: list[tuple[int, ...]]) -> Tensor:
    """In the first of the shapes that fits. Tools differ in which axes of length 1 they save."""
    for shape in shapes:
        if [size for size in shape if size != 1] == [size for size in scales.shape if size != 1]:
            return scales.reshape(shape)
    raise ValueError(
        f"{name} has the shape {list(scales.shape)}, but its matrix needs {list(shapes[0])}."
    )
