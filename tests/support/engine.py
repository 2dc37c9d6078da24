"""Real vLLM engines, each in a process of its own.

The processes are forked from one that has already imported vLLM, which saves most of a start.
"""

import asyncio
import contextlib
import ctypes
import functools
import multiprocessing
import os
import pickle
import signal
import tempfile
import traceback
import uuid
from pathlib import Path

import cloudpickle
import torch

import vllm_ascend
from tests.support import probe
from tests.support.reference import Answer
from vllm_ascend.cli.check.isolation import enter_private_network

# Only the software NPU can attend in fp32. Elsewhere tests allow near-ties instead.
EXACT = bool(vllm_ascend.software_chip())
DEFAULTS = dict(
    dtype="float32" if EXACT else "bfloat16",
    max_model_len=512,
    max_num_seqs=8,
    kv_cache_memory_bytes=64 << 20,
    disable_log_stats=False,
    use_tqdm_on_load=False,
    worker_extension_cls="tests.support.probe.Probe",
)
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.support.preload"])


def greedy(max_tokens=24, **options):
    from vllm import SamplingParams

    options.setdefault("logprobs", Answer.TOP)
    return SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True, **options)


def enter_network_of(pid):
    """Joins a process that has called `enter_private_network`."""
    libc = ctypes.CDLL(None, use_errno=True)
    for kind in ("user", "net") if os.geteuid() else ("net",):
        with open(f"/proc/{pid}/ns/{kind}") as namespace:
            if libc.setns(namespace.fileno(), 0):
                raise OSError(ctypes.get_errno(), "Cannot enter a network namespace")


def _hold_network(is_made):
    enter_private_network()
    is_made.send(True)
    signal.pause()


@contextlib.contextmanager
def shared_network():
    """A private loopback for several engines. It outlives any of them."""
    ours, theirs = _context.Pipe()
    holder = _context.Process(target=_hold_network, args=(theirs,), daemon=True)
    holder.start()
    theirs.close()
    try:
        ours.recv()
        yield functools.partial(enter_network_of, holder.pid)
    finally:
        holder.kill()
        holder.join()


class _InProcess:
    """One replica, stepped by its caller, so that batches are the same in every run."""

    def __init__(self, options):
        from vllm import LLM

        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        self.llm = LLM(**options)

    def generate(self, prompts, params, ranks):
        return self.llm.generate(prompts, params, use_tqdm=False)

    def rpc(self, method, *args):
        return self.llm.collective_rpc(method, args=args)


class _DataParallel:
    """Several replicas behind AsyncLLM, as `vllm serve` runs them."""

    def __init__(self, options):
        from vllm import AsyncEngineArgs
        from vllm.v1.engine.async_llm import AsyncLLM

        self.size = options.get("data_parallel_size", 1)
        self.run = asyncio.new_event_loop().run_until_complete
        self.llm = AsyncLLM.from_engine_args(AsyncEngineArgs(**options))

    def generate(self, prompts, params, ranks):
        params = params if isinstance(params, list) else [params] * len(prompts)
        ranks = ranks or [index % self.size for index in range(len(prompts))]

        async def one(prompt, param, rank):
            stream = self.llm.generate(prompt, param, uuid.uuid4().hex, data_parallel_rank=rank)
            return [output async for output in stream][-1]

        async def every():
            return await asyncio.gather(*map(one, prompts, params, ranks))

        return self.run(every())

    def rpc(self, method, *args):
        return self.run(self.llm.collective_rpc(method, args=args))


def _serve(pipe, options, env):
    os.setsid()
    os.environ.update(env)
    if EXACT and (gib := env.get("VLLM_ASCEND_SIM_GIB")):  # The fork server has read it already.
        torch.ops.npu_sim.set_capacity(int(gib) << 30)
    multiprocessing.current_process()._config["daemon"] = False
    try:
        if enter_network := options.pop("network", None):
            enter_network()
        if options.pop("asynchronous", False) or options.get("data_parallel_size", 1) > 1:
            if EXACT and not enter_network:
                enter_private_network()
            host = _DataParallel(options)
        else:
            host = _InProcess(options)
        pipe.send((None, None))
    except BaseException:
        pipe.send((traceback.format_exc(), None))
        return
    while True:
        function, args = cloudpickle.loads(pipe.recv_bytes())
        try:
            pipe.send((None, function(host, *args)))
        except BaseException:
            pipe.send((traceback.format_exc(), None))


class Engine:
    """Takes the arguments of vllm.LLM, over DEFAULTS. Use it as a context manager.

    `asynchronous` puts it behind AsyncLLM. `network` is what `shared_network` yields.
    """

    def __init__(self, model, env=None, **options):
        options = DEFAULTS | options | {"model": model}
        exact = {"VLLM_ASCEND_SIM_TEST_FP32": "1"} if options["dtype"] == "float32" else {}
        self._pipe, theirs = _context.Pipe()
        self._process = _context.Process(
            target=_serve, args=(theirs, options, exact | (env or {})), daemon=True
        )
        self._process.start()
        theirs.close()
        try:
            self._answer()
        except BaseException:
            self.close()
            raise

    def _answer(self):
        error, result = self._pipe.recv()
        if error:
            raise RuntimeError(f"In the engine's process:\n{error}")
        return result

    def _on_host(self, function, *args):
        self._pipe.send_bytes(cloudpickle.dumps((function, args)))
        return self._answer()

    def call(self, function, *args):
        """Returns function(llm, *args), run in the engine's process."""
        return self._on_host(lambda host: function(host.llm, *args))

    def call_async(self, function, *args):
        """Returns await function(llm, *args), for an asynchronous engine."""
        return self._on_host(lambda host: host.run(function(host.llm, *args)))

    def send_signal(self, number):
        """To all of its processes."""
        os.killpg(self._process.pid, number)

    def generate(self, prompts, params=None, ranks=None):
        """Returns RequestOutputs. A prompt is a list of token ids, or any that vLLM takes."""
        prompts = [{"prompt_token_ids": p} if isinstance(p, list) else p for p in prompts]
        return self._on_host(lambda host: host.generate(prompts, params or greedy(), ranks))

    def tokens(self, prompts, params=None, ranks=None):
        """Returns Answers."""
        return list(map(Answer.of_output, self.generate(prompts, params, ranks)))

    def on_workers(self, function):
        """Returns function(worker) from every worker, by data-parallel rank and then by rank."""
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "function").write_bytes(cloudpickle.dumps(function))
            self._on_host(lambda host: host.rpc("run_from", folder))
            return [pickle.loads(f.read_bytes()) for f in sorted(Path(folder).glob("result-*"))]

    def watch(self):
        """Poisons the cache, and starts recording drafts."""
        self.on_workers(probe.poison_cache)
        self.on_workers(probe.watch_drafts)

    def drafts(self):
        """What was drafted since the last call: see probe.take_drafts."""
        return {k: v for rank in self.on_workers(probe.take_drafts) for k, v in rank.items()}

    def counter(self, name):
        """A Prometheus counter of the engine, such as vllm:spec_decode_num_drafts."""
        from vllm.v1.metrics.reader import get_metrics_snapshot

        return self.call(lambda _: sum(m.value for m in get_metrics_snapshot() if m.name == name))

    def close(self):
        with contextlib.suppress(ProcessLookupError):
            self.send_signal(signal.SIGKILL)
        self._process.join()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.close()
