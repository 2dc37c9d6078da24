"""MC2's communicator. Its operators write into the peers' buffers, so nothing else may use it."""

import os
from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch_npu

from vllm_ascend.device.mc2 import limits_of
from vllm_ascend.device.runtime import current_chip


@dataclass(frozen=True)
class Mc2Group:
    name: str  # HCCL's own, by which the operators find it.
    size: int
    rank: int
    comm_alg: str

    @classmethod
    def of(cls, group: dist.ProcessGroup) -> "Mc2Group":
        """Asking for the name connects the ranks, so they must all call it at about one time."""
        backend = group._get_backend(torch.device("npu"))
        name = backend.get_hccl_comm_name(group.rank())
        return cls(name, group.size(), group.rank(), limits_of(current_chip()).comm_alg)


def new_group(ranks_by_group: list[list[int]], buffer_mib: int) -> dist.ProcessGroup:
    """Every rank of the world must call it. The group takes nothing until it is connected."""
    if buffer_mib:
        # Newer tiling asks the communicator for its size, but older reads this at each call
        # (GetMaxWindowSize in mc2_tiling_utils.cpp), so the two must agree. torch_npu read it once,
        # for its first communicator, so no other grows. os.environ keeps what the user gave.
        os.putenv("HCCL_BUFFSIZE", str(buffer_mib))
    options = torch_npu._C._distributed_c10d.ProcessGroupHCCL.Options()
    options.hccl_config = {"hccl_buffer_size": buffer_mib}
    group, _ = dist.new_subgroups_by_enumeration(ranks_by_group, backend="hccl", pg_options=options)
    return group
