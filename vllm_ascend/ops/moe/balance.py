"""A layer's part in --enable-eplb: it sends rows to their experts' replicas, and counts them.

The router chooses *logical* experts. Ranks hold *physical* ones, each a replica of a logical one.
vLLM's kernel for this gathers and adds one id at a time, which on a vector core is a scalar loop.
"""

import math

import torch
from torch import Tensor
from vllm.distributed.eplb.eplb_state import compute_logical_maps
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig

from vllm_ascend.ops.moe.routing import Routes

# A row takes one of this many lines of a table, and an expert's replicas share the lines evenly.
NUM_LINES = 240
GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


class ReplicaChoices:
    """For each row of a step, where its line starts in a layer's table. Like layers share it."""

    def __init__(self, moe: FusedMoEConfig, device: torch.device) -> None:
        self.num_logical_experts = moe.num_logical_experts
        self.num_physical_experts = moe.num_experts
        self.table_shape = table_shape(moe)
        # Ranks that route the same rows must choose alike. The others number their rows in turns,
        # or with one row each they would all choose the same replica.
        turn = moe.ep_rank if moe.sp_size > 1 else moe.dp_rank
        rows = torch.arange(moe.max_num_tokens, dtype=torch.float64, device="cpu")
        numbers = rows * moe.dp_size * moe.sp_size + turn
        num_lines, width = self.table_shape
        # Multiples of this ratio spread evenly, however few there are.
        lines = (numbers * GOLDEN_RATIO).frac() * num_lines
        self.starts = (lines.int()[:, None] * width).to(device)

    def table_for(self, physical_to_logical: Tensor) -> Tensor:
        """Both are on the host. The last column turns one id of padding into the other."""
        num_lines, _ = self.table_shape
        replicas, counts = compute_logical_maps(physical_to_logical, self.num_logical_experts)
        chosen = counts[:, None] * torch.arange(num_lines, device="cpu") // num_lines
        table = torch.full(
            self.table_shape,
            self.num_physical_experts,
            dtype=torch.int32,
            device="cpu",
            pin_memory=True,
        )
        table[:, :-1] = replicas.gather(1, chosen).T
        return table


def table_shape(moe: FusedMoEConfig) -> tuple[int, int]:
    has_replicas = moe.num_experts > moe.num_logical_experts
    return NUM_LINES if has_replicas else 1, moe.num_logical_experts + 1


class LayerBalancer:
    """Graphs capture its tensors, so they change only in place."""

    def __init__(self, choices: ReplicaChoices, local_load: Tensor) -> None:
        self._choices = choices
        self._local_load = local_load
        self._table = local_load.new_empty(choices.table_shape, dtype=torch.int32)

    def place(self, physical_to_logical: Tensor) -> None:
        self._table.copy_(self._choices.table_for(physical_to_logical), non_blocking=True)

    def to_physical(self, routes: Routes) -> Routes:
        # Unmarked padding may have NaN for logits, and then any ids.
        ids = routes.topk_ids.clamp(0, self._choices.num_logical_experts)
        if len(self._table) > 1:
            ids += self._choices.starts[: len(ids)]
        physical_ids = self._table.view(-1).index_select(0, ids.flatten())
        return routes._replace(topk_ids=physical_ids.view_as(ids))

    def record(self, group_list: Tensor) -> None:
        """Counted where they arrive, rows count once by any dispatcher, and padding never does."""
        self._local_load.add_(group_list)
