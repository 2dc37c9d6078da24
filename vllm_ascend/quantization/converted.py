"""Experts that become int8 as they load, from FP8, FP4 or floats. They then run as W8A8's do."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig

from vllm_ascend.checkpoints.deferred import pieces
from vllm_ascend.checkpoints.schemes import Scheme
from vllm_ascend.quantization.w8a8 import Int8MoEMethod

SMALLEST_SCALE = 2.0**-100  # For a row of zeros.


class ConvertedMoEMethod(Int8MoEMethod):
    def __init__(self, moe: FusedMoEConfig, scheme: Scheme) -> None:
        super().__init__(moe, replace(scheme, strategies=("channel",)))

    @override
    def create_weights(self, layer: RoutedExperts, *args: Any, **kwargs: Any) -> None:
        def weight_loader(
            param: Tensor,
            loaded_weight: Tensor,
            weight_name: str,
            shard_id: str,
            expert_id: int,
            return_success: bool = False,
        ) -> bool:
            """It takes the arguments of vLLM's, and says whether this rank holds the expert."""
            local_id = layer._map_global_expert_id_to_local_expert_id(expert_id)
            if local_id >= 0:
                _load_matrix(layer, loaded_weight, shard_id, local_id)
            return local_id >= 0

        kwargs["weight_loader"] = weight_loader
        super().create_weights(layer, *args, **kwargs)


def _load_matrix(layer: RoutedExperts, matrix: Tensor, shard_id: str, local_id: int) -> None:
    """The scales are for this rank's slice alone, so no rank reads another's columns."""
    if shard_id == "w2":
        split_axis = 1
        codes, scales = layer.w2_weight.data[local_id], layer.w2_weight_scale.data[local_id]
    else:
        split_axis = 0
        half = ("w1", "w3").index(shard_id)
        codes = layer.w13_weight.data[local_id].chunk(2)[half]
        scales = layer.w13_weight_scale.data[local_id].chunk(2)[half]
    width = codes.shape[split_axis]
    whole_shape = list(codes.shape)
    whole_shape[split_axis] *= layer.moe_config.tp_size
    if list(matrix.shape) != whole_shape:
        raise ValueError(f"Its shape is {list(matrix.shape)}, and config.json gives {whole_shape}")
    own_slice = matrix.narrow(split_axis, layer.moe_config.tp_rank * width, width)
    if codes.is_meta:  # A layerwise reload first rehearses, and counts what is copied.
        codes.copy_(own_slice)
        scales.copy_(own_slice[:, :1])
    else:
        round_to_int8(own_slice, codes, scales)


def round_to_int8(matrix: Tensor, codes: Tensor, scales: Tensor) -> None:
    """Fills `codes`, and a column of `scales` with one for each row. Either may be on the card."""
    for rows in pieces(matrix):
        piece = matrix[rows].clone().float()
        peaks = torch.maximum(piece.amax(1, keepdim=True), -piece.amin(1, keepdim=True))
        # The grouped product may take its scales in bf16, so the codes are fitted to those. That
        # rounding leaves a peak below 127.5.
        steps = (peaks / 127).clamp_(min=SMALLEST_SCALE).bfloat16().float()
        codes[rows].copy_(piece.mul_(1 / steps).round_().to(torch.int8))
        scales[rows].copy_(steps)
