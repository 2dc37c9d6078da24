"""The `hccl` process group: gloo's collectives, each communicator on a stream of its own.

As in torch_npu's ProcessGroupHCCL.cpp, that stream first waits for the caller's, and the caller's
waits for it only in `Work.wait`. hazards.py reports what does not wait.
"""

import ctypes
import functools
import os
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import timedelta

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _DistributedBackendOptions
from torch.distributed.distributed_c10d import AllgatherOptions

from vllm_ascend.sim import hazards, streams
from vllm_ascend.sim.launch import Operator

# These are the dtypes that torch_npu's ProcessGroupHCCL.cpp reduces.
REDUCIBLE = {
    torch.int8,
    torch.int16,
    torch.int32,
    torch.int64,
    torch.float16,
    torch.bfloat16,
    torch.float32,
}
TAGS = {"send": 0, "broadcast": 1}
NAMED: dict[str, "ProcessGroupHCCL"] = {}  # The communicators whose names have been asked for.


def buffer_setting() -> int:
    """HCCL_BUFFSIZE as C++ sees it, which `os.putenv` changes without `os.environ`."""
    getenv = ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_char_p)(("getenv", ctypes.CDLL(None)))
    return int(getenv(b"HCCL_BUFFSIZE") or 200)


# torch_npu reads it only for its first communicator (OptionsManager.cpp).
_default_buffer_mib = functools.cache(buffer_setting)


class Work(dist.Work):
    def __init__(self, end: streams.Clock | None, sent: Future[object] | None = None) -> None:
        """Without `end` it is part of a capture."""
        super().__init__()
        self._end = end
        self._sent = sent

    def wait(self, timeout: timedelta | None = None) -> bool:
        if self._end is None:
            streams.unjoined.discard(self)
        else:
            streams.follow(streams.current().index, self._end)
        return True

    def is_completed(self) -> bool:
        return (self._sent is None or self._sent.done()) and streams.poll(self._end or [])


class ProcessGroupHCCL(dist.ProcessGroup):
    class Options:
        def __init__(self) -> None:
            self.hccl_config: dict[str, int] = {}

    def __init__(self, group: _DistributedBackendOptions, options: Options | None) -> None:
        rank, size = group.group_rank, group.group_size
        super().__init__(rank, size)
        self._gloo = dist.ProcessGroupGloo(group.store, rank, size, group.timeout)
        config = {} if options is None else options.hccl_config
        self.buffer_mib = config.get("hccl_buffer_size", _default_buffer_mib())
        self.bytes_sent = 0  # To other ranks, by MC2, all-gathers and reduce-scatters.
        self._use: str | None = None
        self._last_mc2_operator = "combine"
        self._name = ""
        # Each pair that sends has a communicator of its own, under the peer. Collectives share one.
        self._streams: dict[int | None, torch.Stream] = defaultdict(torch.Stream)
        self._courier = ThreadPoolExecutor(1)
        self._connected = False
        if size > 1:
            hazards.watching = True

    def getBackendName(self) -> str:
        return "hccl"

    def _set_group_name(self, name: str) -> None:
        self._name = name

    @property
    def group_name(self) -> str:
        return self._name

    def _get_backend(self, device: torch.device) -> "ProcessGroupHCCL":
        if device.type != "npu":
            raise RuntimeError(f"No backend type associated with device type {device.type}")
        return self

    def get_hccl_comm_name(self, rank: int) -> str:
        self._connect("get_hccl_comm_name")
        name = f"group_name_{self._name}"
        NAMED[name] = self
        return name

    def use_for(self, use: str) -> None:
        """See op-plugin's page for npu_moe_distribute_dispatch_v2."""
        if self._use not in (None, use):
            raise RuntimeError("MC2's communicator may be used for nothing else.")
        self._use = use

    def meet(self, operator: str, arguments: tuple[int, ...]) -> None:
        """MC2's operators run on their caller's stream, and wait there for every rank."""
        if operator == self._last_mc2_operator:
            raise RuntimeError("MC2's dispatch and combine must alternate.")
        self._last_mc2_operator = operator
        mine = torch.tensor([sum(operator.encode()), *arguments], device="cpu")
        everyone = mine.new_empty(self.size(), len(mine))
        self._gloo.allgather([list(everyone)], [mine]).wait()
        if (everyone != mine).any():
            raise RuntimeError(
                f"A card would hang here: rank {self.rank()} is in MC2's {operator}, but the "
                f"ranks' calls differ ({everyone.tolist()})."
            )

    def swap(
        self, rows: torch.Tensor, sent: list[int], received: list[int], is_payload: bool = True
    ) -> torch.Tensor:
        """An all-to-all of host tensors, for MC2's operators."""
        output = rows.new_empty(sum(received), *rows.shape[1:])
        options = dist.AllToAllOptions()
        self._gloo.alltoall_base(output, rows.contiguous(), received, sent, options).wait()
        if is_payload and len(rows):
            self.bytes_sent += (len(rows) - sent[self.rank()]) * rows[0].nbytes
        return output

    def _launch(
        self,
        name: str,
        run: Callable[..., Future[object] | None],
        output: torch.Tensor | None,
        input: torch.Tensor | None = None,
        peer: int | None = None,
    ) -> Work:
        """`run` takes those of the tensors that are given. It returns what it left unsent."""
        self.use_for("collectives")
        tensors = [tensor for tensor in (output, input) if tensor is not None]
        for tensor in tensors:
            if tensor.is_cpu or not tensor.is_contiguous():
                raise RuntimeError(f"HCCL {name} takes only contiguous NPU tensors.")
            if "reduce" in name and tensor.dtype not in REDUCIBLE:
                raise RuntimeError(f"HCCL cannot reduce {tensor.dtype}.")
        caller = streams.current()
        hccl_stream = streams.get(self._streams[peer].stream_id)
        name = f"hccl {self._name} {name}"
        sends: list[Future[object]] = []

        def compute(*on_host: torch.Tensor) -> None:
            if sent := run(*on_host):
                streams.end_with(hccl_stream, sent)
                sends[:] = [sent]

        if caller in streams.capturing:
            Operator(name, compute)(*tensors)
            work = Work(None)
            streams.unjoined.add(work)
            return work
        streams.follow(hccl_stream.index, streams.mark(caller.index))
        hazards.before_collective(name, hccl_stream, caller, tensors)
        with self._streams[peer]:
            Operator(name, compute)(*tensors)
        hazards.after_collective(hccl_stream, input, output)
        return Work(streams.mark(hccl_stream.index), *sends)

    def _together(self, name: str, run: Callable[..., dist.Work], *tensors: torch.Tensor) -> Work:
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
        wait = float(arrivals.max() - arrivals.min())
        if wait > timeout:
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
        mine = _header(name, tensor)
        theirs = torch.empty_like(mine)
        self._gloo.recv([theirs], peer, TAGS[name]).wait()
        self._compare(name, mine, theirs)
        self._gloo.recv([tensor], peer, TAGS[name]).wait()

    def send(self, tensors: list[torch.Tensor], peer: int, tag: int) -> Work:
        def post(tensor: torch.Tensor) -> Future[object]:
            return self._post("send", tensor, [peer])

        return self._launch("send", post, output=None, input=tensors[0], peer=peer)

    def recv(self, tensors: list[torch.Tensor], peer: int, tag: int) -> Work:
        def collect(tensor: torch.Tensor) -> None:
            self._collect("send", tensor, peer)

        return self._launch("recv", collect, output=tensors[0], peer=peer)

    def broadcast(self, tensors: list[torch.Tensor], opts: dist.BroadcastOptions) -> Work:
        root = opts.rootRank
        others = [rank for rank in range(self.size()) if rank != root]

        def post(tensor: torch.Tensor) -> Future[object]:
            return self._post("broadcast", tensor, others)

        def collect(tensor: torch.Tensor) -> None:
            self._collect("broadcast", tensor, root)

        if self.rank() == root:
            return self._launch("broadcast", post, output=None, input=tensors[0])
        return self._launch("broadcast", collect, output=tensors[0])

    def allreduce(self, tensors: list[torch.Tensor], opts: dist.AllreduceOptions) -> Work:
        def run(tensor: torch.Tensor) -> dist.Work:
            return self._gloo.allreduce([tensor], opts)

        return self._together("all_reduce", run, *tensors)

    def all_gather_single(
        self, output: torch.Tensor, input: torch.Tensor, opts: AllgatherOptions
    ) -> Work:
        def run(output: torch.Tensor, input: torch.Tensor) -> dist.Work:
            self.bytes_sent += (self.size() - 1) * input.nbytes
            return self._gloo.allgather([list(output.view(self.size(), -1))], [input.view(-1)])

        return self._together("all_gather", run, output, input)

    def reduce_scatter_single(
        self, output: torch.Tensor, input: torch.Tensor, opts: dist.ReduceScatterOptions
    ) -> Work:
        def run(output: torch.Tensor, input: torch.Tensor) -> dist.Work:
            self.bytes_sent += (self.size() - 1) * output.nbytes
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
        opts: dist.AllToAllOptions,
    ) -> Work:
        def run(output: torch.Tensor, input: torch.Tensor) -> dist.Work:
            return self._gloo.alltoall_base(output, input, output_sizes, input_sizes, opts)

        return self._together("all_to_all", run, output, input)

    def barrier(self, opts: dist.BarrierOptions | None = None) -> dist.Work:
        return self._gloo.barrier()


def _header(name: str, tensor: torch.Tensor) -> torch.Tensor:
    """What ranks compare to learn that they are in the same collective, with the same size."""
    return torch.tensor([sum(name.encode()), tensor.nbytes], device="cpu")


def register() -> None:
    dist.Backend.register_backend("hccl", ProcessGroupHCCL, extended_api=True, devices=["npu"])
