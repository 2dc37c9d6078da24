"""Turns the release's tensors into those that vLLM's layers load."""

import re

from torch import Tensor
from vllm.distributed import get_tensor_model_parallel_world_size
from vllm.model_executor.models.utils import WeightsMapper

from vllm_ascend.checkpoints import Weights

# For the names within a decoder layer, as `in_vllm_layout` leaves them.
LAYER_NAMES = WeightsMapper(
    orig_to_new_suffix={
        ".gate.bias": ".gate.e_score_correction_bias",
        ".w2_md.weight": ".down_proj.weight",
        ".rel_logits_proj.proj": ".bias_table",
    },
    orig_to_new_stacked={
        ".wq_du.": (".qkvr.", 0),
        ".wk_dv.": (".qkvr.", 1),
        ".wv_dv.": (".qkvr.", 2),
        ".wr_du.": (".qkvr.", 3),
        ".mlp.gate_proj.": (".mlp.gate_up_proj.", 0),
        ".mlp.up_proj.": (".mlp.gate_up_proj.", 1),
        ".shared_experts.gate_proj.": (".shared_experts.gate_up_proj.", 0),
        ".shared_experts.up_proj.": (".shared_experts.gate_up_proj.", 1),
    },
)
# A converted release of compressed-tensors has ".weight" after a stack of experts.
MLP_MATRIX = re.compile(r"(.*)\.(w13_dn|(?:shared_)?w(?:13|2)_weight)(?:\.weight)?")


def in_vllm_layout(weights: Weights) -> Weights:
    for name, weight in weights:
        if name.endswith("_sconv.weight"):
            yield name, weight.squeeze(1).T
        elif name.endswith(".rel_logits_proj.proj"):  # By distance, and so against the keys' order.
            yield name, weight.flip(1)
        elif match := MLP_MATRIX.fullmatch(name):
            yield from _mlp_matrices(match[1], match[2], weight)
        else:
            yield name, weight


def _mlp_matrices(layer: str, saved_name: str, weight: Tensor) -> Weights:
    matrices = {"down_proj": weight}
    if "w13" in saved_name:  # The rows of gate and up alternate.
        matrices = {"gate_proj": weight[..., 0::2, :], "up_proj": weight[..., 1::2, :]}
    for name, matrix in matrices.items():
        if saved_name == "w13_dn":
            yield f"{layer}.{name}.weight", matrix
        elif not saved_name.startswith("shared"):
            for expert_id, expert in enumerate(matrix.unbind()):
                yield f"{layer}.{expert_id}.{name}.weight", expert
        elif name == "down_proj":
            yield f"{layer}.{name}.weight", _joined_by_rank(matrix.mT).T
        else:
            yield f"{layer}.{name}.weight", _joined_by_rank(matrix)


def _joined_by_rank(experts: Tensor) -> Tensor:
    """One matrix of the experts' rows, in which each rank's share has some of every expert."""
    by_rank = experts.unflatten(1, (get_tensor_model_parallel_world_size(), -1))
    return by_rank.transpose(0, 1).flatten(0, 2)
