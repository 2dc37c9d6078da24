"""The device communicator. vLLM's base class already does the even collectives."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from typing_extensions import override
from vllm.distributed.device_communicators.all2all import AgRsAll2AllManager
from vllm.distributed.device_communicators.base_device_communicator import DeviceCommunicatorBase


class HcclCommunicator(DeviceCommunicatorBase):
    """Experts are reached by all-gather and reduce-scatter, with sizes that vLLM has agreed.

    Ranks differ in rows only in eager steps. They are padded to the longest, because HCCL's
    uneven collectives depend on the chip and the release.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.use_all2all:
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
        return torch.cat([share[:size] for share, size in zip(shares, sizes, strict=True)])

    @override
    def reduce_scatterv(
        self, input_: Tensor, dim: int = -1, sizes: list[int] | None = None
    ) -> Tensor:
        if sizes is None or min(sizes) == max(sizes):
            return self.reduce_scatter(input_, dim)
        longest = max(sizes)
        padded = torch.cat([_pad_rows(share, longest) for share in input_.split(sizes)])
        return self.reduce_scatter(padded, dim=0)[: sizes[self.rank_in_group]]

    @override
    def dispatch_router_logits(
        self, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor] | tuple[Tensor, Tensor, list[Tensor]]:
        assert self.all2all_manager is not None
        return self.all2all_manager.dispatch_router_logits(*args, **kwargs)

    @override
    def combine(self, *args: Any, **kwargs: Any) -> Tensor:
        assert self.all2all_manager is not None
        return self.all2all_manager.combine(*args, **kwargs)


def _pad_rows(matrix: Tensor, rows: int) -> Tensor:
    return F.pad(matrix, (0, 0, 0, rows - len(matrix)))
