"""The `hccl` process group: gloo's collectives, queued on the device's streams."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _create_work_from_future

from vllm_ascend.sim.launch import Operator

# torch_npu's ProcessGroupHCCL.cpp
REDUCIBLE = {torch.int8, torch.int16, torch.int32, torch.int64}
REDUCIBLE |= {torch.float16, torch.bfloat16, torch.float32}


class ProcessGroupHCCL(dist.ProcessGroup):
    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)
        self._gloo: Any = dist.ProcessGroupGloo(store, rank, size, timeout)
        self._name = ""

    def getBackendName(self) -> str:
        return "hccl"

    def _set_group_name(self, name: str) -> None:
        self._name = name

    @property
    def group_name(self) -> Any:
        return self._name

    def _launch(self, name: str, run: Callable[..., Any], *tensors: torch.Tensor) -> Any:
        for tensor in tensors:
            if tensor.is_cpu or not tensor.is_contiguous():
                raise RuntimeError(f"HCCL {name} takes only contiguous NPU tensors.")
            if "reduce" in name and tensor.dtype not in REDUCIBLE:
                raise RuntimeError(f"HCCL cannot reduce {tensor.dtype}.")

        def compute(*on_host: torch.Tensor) -> None:
            self._meet(name, on_host[-1])
            run(*on_host).wait()

        Operator(f"hccl {self._name} {name}", compute)(*tensors)
        done: torch.futures.Future[Any] = torch.futures.Future()
        done.set_result(list(tensors))
        return _create_work_from_future(done)

    def _meet(self, name: str, tensor: torch.Tensor) -> None:
        mine = torch.tensor([sum(name.encode()), tensor.nbytes], device="cpu")
        everyone = mine.new_empty(self.size(), 2)
        self._gloo.allgather([list(everyone)], [mine]).wait()
        if (everyone != mine).any():
            raise RuntimeError(
                f"A card would hang here: rank {self.rank()} is in {name} of {tensor.nbytes} "
                f"bytes, but the ranks' collectives differ (bytes: {everyone[:, 1].tolist()})."
            )

    def allreduce(self, tensors: Any, opts: Any) -> Any:
        return self._launch("all_reduce", lambda t: self._gloo.allreduce([t], opts), *tensors)

    def broadcast(self, tensors: Any, opts: Any) -> Any:
        return self._launch("broadcast", lambda t: self._gloo.broadcast([t], opts), *tensors)

    def all_gather_single(self, output: torch.Tensor, input: torch.Tensor, opts: Any) -> Any:
        def run(output: torch.Tensor, input: torch.Tensor) -> Any:
            return self._gloo.allgather([list(output.view(self.size(), -1))], [input.view(-1)])

        return self._launch("all_gather", run, output, input)

    def reduce_scatter_single(self, output: torch.Tensor, input: torch.Tensor, opts: Any) -> Any:
        def run(output: torch.Tensor, input: torch.Tensor) -> Any:
            total = input.clone()
            work = self._gloo.allreduce([total], opts.reduceOp)
            work.wait()
            output.copy_(total.view(self.size(), *output.shape)[self.rank()])
            return work

        return self._launch("reduce_scatter", run, output, input)

    def all_to_all_single(
        self,
        output: torch.Tensor,
        input: torch.Tensor,
        output_sizes: list[int],
        input_sizes: list[int],
        opts: Any,
    ) -> Any:
        def run(output: torch.Tensor, input: torch.Tensor) -> Any:
            return self._gloo.alltoall_base(output, input, output_sizes, input_sizes, opts)

        return self._launch("all_to_all", run, output, input)

    def barrier(self, opts: Any = None) -> Any:
        return self._gloo.barrier()


def register() -> None:
    dist.Backend.register_backend("hccl", ProcessGroupHCCL, devices=["npu"])
