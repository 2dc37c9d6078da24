"""The `hccl` process group: gloo's collectives, each communicator on a stream of its own.

As in torch_npu's ProcessGroupHCCL.cpp, that stream first waits for the caller's, and the caller's
waits for it only in `Work.wait`. hazards.py reports what does not wait.
"""

import os
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from vllm_ascend.sim import hazards, streams
from vllm_ascend.sim.launch import Operator

# torch_npu's ProcessGroupHCCL.cpp
REDUCIBLE = {torch.int8, torch.int16, torch.int32, torch.int64}
REDUCIBLE |= {torch.float16, torch.bfloat16, torch.float32}
TAGS = {"send": 0, "broadcast": 1}


class Work(dist.Work):
    def __init__(self, end: streams.Clock | None, sent: Future[object] | None = None) -> None:
        """Without `end` it is part of a capture."""
        super().__init__()
        self._end, self._sent = end, sent

    def wait(self, timeout: Any = None) -> bool:
        if self._end is None:
            streams.unjoined.discard(self)
        else:
            streams.follow(streams.current().index, self._end)
        return True

    def is_completed(self) -> bool:
        return (self._sent is None or self._sent.done()) and streams.poll(self._end or [])


class ProcessGroupHCCL(dist.ProcessGroup):
    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)
        self._gloo: Any = dist.ProcessGroupGloo(store, rank, size, timeout)
        self._name = ""
        # By peer: each pair that sends has a communicator of its own. Collectives share one.
        self._streams: dict[int | None, torch.Stream] = defaultdict(torch.Stream)
        self._courier = ThreadPoolExecutor(1)
        self._connected = False
        hazards.watching |= size > 1

    def getBackendName(self) -> str:
        return "hccl"

    def _set_group_name(self, name: str) -> None:
        self._name = name

    @property
    def group_name(self) -> Any:
        return self._name

    def _launch(
        self,
        name: str,
        run: Callable[..., Future[object] | None],
        output: torch.Tensor | None,
        input: torch.Tensor | None = None,
        peer: int | None = None,
    ) -> Work:
        """`run` takes those of the tensors that are given. It returns what it left unsent."""
        tensors = [tensor for tensor in (output, input) if tensor is not None]
        for tensor in tensors:
            if tensor.is_cpu or not tensor.is_contiguous():
                raise RuntimeError(f"HCCL {name} takes only contiguous NPU tensors.")
            if "reduce" in name and tensor.dtype not in REDUCIBLE:
                raise RuntimeError(f"HCCL cannot reduce {tensor.dtype}.")
        caller, own = streams.current(), streams.get(self._streams[peer].stream_id)
        name = f"hccl {self._name} {name}"
        sends: list[Future[object]] = []

        def compute(*on_host: torch.Tensor) -> None:
            if sent := run(*on_host):
                streams.end_with(own, sent)
                sends[:] = [sent]

        if caller in streams.capturing:
            Operator(name, compute)(*tensors)
            streams.unjoined.add(work := Work(None))
            return work
        streams.follow(own.index, streams.mark(caller.index))
        hazards.before_collective(name, own, caller, tensors)
        with self._streams[peer]:
            Operator(name, compute)(*tensors)
        hazards.after_collective(own, input, output)
        return Work(streams.mark(own.index), *sends)

    def _together(self, name: str, run: Callable[..., Any], *tensors: torch.Tensor) -> Work:
        def meet_and_run(*on_host: torch.Tensor) -> None:
            self._connect(name)
            mine = _header(name, on_host[-1])
            everyone = mine.new_empty(self.size(), 2)
            self._gloo.allgather([list(everyone)], [mine]).wait()
            self._compare(name, mine, everyone)
            run(*on_host).wait()

        return self._launch(name, meet_and_run, *tensors)

    def _connect(self, name: str) -> None:
        """HCCL connects at the first collective, and waits only so long for the last rank.

        See CANN's page on HCCL_CONNECT_TIMEOUT.
        """
        if self._connected:
            return
        self._connected = True
        arrivals = torch.empty(self.size(), 1, dtype=torch.float64, device="cpu")
        self._gloo.allgather([list(arrivals)], [arrivals.new_full([1], time.time())]).wait()
        timeout = int(os.environ.get("HCCL_CONNECT_TIMEOUT") or 120)
        if (wait := float(arrivals.max() - arrivals.min())) > timeout:
            raise RuntimeError(
                f"HCCL timed out: ranks came {wait:.0f} s apart to their first collective, {name}, "
                f"and HCCL_CONNECT_TIMEOUT is {timeout} s."
            )

    def _compare(self, name: str, mine: torch.Tensor, others: torch.Tensor) -> None:
        if (others != mine).any():
            raise RuntimeError(
                f"A card would hang here: rank {self.rank()} is in {name} of {mine[1]} "
                f"bytes, but the ranks' collectives differ (bytes: {others[..., 1].tolist()})."
            )

    def _post(self, name: str, tensor: torch.Tensor, peers: list[int]) -> Future[object]:
        """The sender's host goes on, as on a card, until it waits for this stream."""
        parts = _header(name, tensor), tensor.clone()
        works = [self._gloo.send([part], peer, TAGS[name]) for peer in peers for part in parts]
        return self._courier.submit(lambda: [work.wait() for work in works])

    def _collect(self, name: str, tensor: torch.Tensor, peer: int) -> None:
        theirs = torch.empty_like(mine := _header(name, tensor))
        self._gloo.recv([theirs], peer, TAGS[name]).wait()
        self._compare(name, mine, theirs)
        self._gloo.recv([tensor], peer, TAGS[name]).wait()

    def send(self, tensors: Any, peer: int, tag: int) -> Any:
        return self._launch("send", lambda t: self._post("send", t, [peer]), None, tensors[0], peer)

    def recv(self, tensors: Any, peer: int, tag: int) -> Any:
        return self._launch("recv", lambda t: self._collect("send", t, peer), tensors[0], peer=peer)

    def broadcast(self, tensors: Any, opts: Any) -> Any:
        name, root = "broadcast", opts.rootRank
        if self.rank() != root:
            return self._launch(name, lambda t: self._collect(name, t, root), tensors[0])
        others = [rank for rank in range(self.size()) if rank != root]
        return self._launch(name, lambda t: self._post(name, t, others), None, tensors[0])

    def allreduce(self, tensors: Any, opts: Any) -> Any:
        return self._together("all_reduce", lambda t: self._gloo.allreduce([t], opts), *tensors)

    def all_gather_single(self, output: torch.Tensor, input: torch.Tensor, opts: Any) -> Any:
        def run(output: torch.Tensor, input: torch.Tensor) -> Any:
            return self._gloo.allgather([list(output.view(self.size(), -1))], [input.view(-1)])

        return self._together("all_gather", run, output, input)

    def reduce_scatter_single(self, output: torch.Tensor, input: torch.Tensor, opts: Any) -> Any:
        def run(output: torch.Tensor, input: torch.Tensor) -> Any:
            total = input.clone()
            work = self._gloo.allreduce([total], opts.reduceOp)
            work.wait()
            output.copy_(total.view(self.size(), *output.shape)[self.rank()])
            return work

        return self._together("reduce_scatter", run, output, input)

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

        return self._together("all_to_all", run, output, input)

    def barrier(self, opts: Any = None) -> Any:
        return self._gloo.barrier()


def _header(name: str, tensor: torch.Tensor) -> torch.Tensor:
    return torch.tensor([sum(name.encode()), tensor.nbytes], device="cpu")


def register() -> None:
    dist.Backend.register_backend("hccl", ProcessGroupHCCL, devices=["npu"])
