"""The device communicator. vLLM's base class already does the even collectives."""

import itertools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from typing_extensions import override
from vllm.distributed.device_communicators.all2all import AgRsAll2AllManager
from vllm.distributed.device_communicators.base_device_communicator import DeviceCommunicatorBase


class HcclCommunicator(DeviceCommunicatorBase):
    """Its uneven collectives take rows to experts and back, with sizes that vLLM has agreed.

    Ranks differ in rows only in eager steps. They are padded to the longest, because HCCL's
    uneven collectives depend on the chip and the release.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.use_all2all:  # vLLM's runner asks it whether ranks may fail.
            self.all2all_manager = AgRsAll2AllManager(self.cpu_group)

    @override
    def all_gather(self, input_: Tensor, dim: int = -1) -> Tensor:
        return super().all_gather(input_.contiguous(), dim)

    @override
    def all_gatherv(
        self, input_: Tensor | list[Tensor], dim: int = 0, sizes: list[int] | None = None
    ) -> Tensor | list[Tensor]:
        if isinstance(input_, list):
            return [self.all_gatherv(tensor, dim, sizes) for tensor in input_]
        if sizes is None or min(sizes) == max(sizes):
            return self.all_gather(input_, dim)
        longest = max(sizes)
        shares = self.all_gather(_pad_rows(input_, longest), dim=0).split(longest)
        return torch.cat([share[:size] for share, size in zip(shares, sizes, strict=True) if size])

    @override
    def reduce_scatterv(
        self, input_: Tensor, dim: int = -1, sizes: list[int] | None = None
    ) -> Tensor:
        if sizes is None or min(sizes) == max(sizes):
            return self.reduce_scatter(input_, dim)
        longest = max(sizes)
        # A share is padded with the rows that follow it, whose sums its rank then drops.
        rows = _pad_rows(input_, len(input_) + longest)
        starts = itertools.accumulate(sizes[:-1], initial=0)
        padded = torch.cat([rows[start : start + longest] for start in starts])
        del rows
        return self.reduce_scatter(padded, dim=0)[: sizes[self.rank_in_group]]


def _pad_rows(matrix: Tensor, rows: int) -> Tensor:
    if len(matrix) == 0:
        return matrix.new_zeros(rows, matrix.shape[1])
    return F.pad(matrix, (0, 0, 0, rows - len(matrix)))
