"""A decode server's worker, which finds the prefill server's and sends them pulls."""

import asyncio
import time
from collections.abc import Collection, Coroutine
from typing import Any, cast

import msgspec
from typing_extensions import override
from vllm.distributed.kv_transfer.kv_connector.v1.mooncake.mooncake_connector import (
    MooncakeConnectorWorker,
    PullReqMeta,
    TransferRegion,
)
from vllm.logger import init_logger

from vllm_ascend.transfer.mooncake import handshake
from vllm_ascend.transfer.mooncake.bootstrap import Peer, engine_key, knock, list_engines
from vllm_ascend.transfer.mooncake.failures import Failures
from vllm_ascend.transfer.mooncake.scheduler import Wanted
from vllm_ascend.transfer.mooncake.settings import write_timeout_seconds

logger = init_logger(f"vllm.{__name__}")

Pulls = dict[str, PullReqMeta]

# How vLLM's reasons begin where the prefill server does not have a request.
NOT_HELD = ("KV expired on P side", "peer finished without reporting")
NOT_HELD_SENTENCE = (
    "The prefill server does not hold this request's KV cache. It has restarted, aborted the "
    "request or let its lease expire; or another of its data-parallel ranks took the request, "
    "which vllm-router avoids with --intra-node-data-parallel-size."
)


class Receiver(MooncakeConnectorWorker):
    """All but the constructor and `take_failures` runs in the thread of vLLM's `receiver_loop`."""

    description: dict[str, str]
    regions: list[TransferRegion]

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._failures: list[tuple[str, str]] = []
        self._tasks: set[asyncio.Task[None]] = set()

    def take_failures(self) -> Failures | None:
        if not self._failures:
            return None
        sentences = {}
        while self._failures:  # From the last, so that a request keeps its first.
            req_id, sentence = self._failures.pop()
            sentences[req_id] = sentence
        return Failures(sentences)

    def _start(self, work: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)  # The loop holds a task only weakly.
        task.add_done_callback(self._tasks.discard)

    @override
    async def _start_load_kv(self, reqs_to_recv: dict[str, Pulls]) -> None:
        for engine, pulls in reqs_to_recv.items():
            self._start(self._pull_from(engine, pulls))

    async def _pull_from(self, engine: str, pulls: Pulls) -> None:
        """A prefill server that has restarted has other ports, and perhaps another address."""
        workers = self._remote_agents.get(engine)
        if workers and await knock(workers[0][0]) is not Peer.LISTENING:
            self._remote_agents.pop(engine, None)
        url = next(iter(pulls.values())).remote_bootstrap_addr
        if engine not in self._remote_agents:
            await self._query_bootstrap(url)
        if engine in self._remote_agents:
            self.receive_kv(engine, pulls)
        else:
            reason = f"no bootstrap server at {url} lists its workers"
            self._handle_failed_recv(pulls, list(pulls), reason)

    @override
    async def _query_bootstrap(self, remote_bootstrap_addr: str) -> None:
        """Keeps each engine under its `engine_key`, where vLLM would use its id."""
        try:
            engines = await list_engines(remote_bootstrap_addr)
        except Exception as error:  # A client may have made the address up.
            logger.error("The bootstrap server at %s failed: %r", remote_bootstrap_addr, error)
            return
        for engine in engines:
            key = engine_key(remote_bootstrap_addr, engine.engine_id)
            self._remote_agents[key] = engine.worker_addr
            self._tp_size[key] = len(engine.worker_addr)

    @override
    async def receive_kv_from_single_worker(self, worker_addr: str, pull_metas: Pulls) -> None:
        for pull in pull_metas.values():
            cast(Wanted, pull).worker_urls += (worker_addr,)
        await super().receive_kv_from_single_worker(worker_addr, pull_metas)

    @override
    def _build_pull_metadata(self, pull_metas: Pulls, *, include_layout: bool) -> handshake.Pull:
        stock = super()._build_pull_metadata(pull_metas, include_layout=include_layout)
        message = handshake.Pull(**msgspec.structs.asdict(stock))
        for req_id, pull in pull_metas.items():
            message.prompt_digests[req_id] = cast(Wanted, pull).prompt_digest
        if include_layout:
            message.description = self.description
            message.regions = self.regions
        return message

    @override
    def _handle_failed_recv(self, pull_metas: Pulls, req_ids: Collection[str], reason: str) -> None:
        may_be_writing = False
        if reason.startswith(handshake.DIFFER):
            sentence = reason
        elif reason.startswith(NOT_HELD):
            sentence = NOT_HELD_SENTENCE
        else:
            sentence = f"The KV cache did not arrive from the prefill server: {reason.rstrip('.')}."
            may_be_writing = True
        for req_id in req_ids:
            pull = pull_metas.get(req_id)
            if not isinstance(pull, Wanted) or not any(pull.local_block_ids):
                continue
            self._failures.append((req_id, sentence))
            self._remote_agents.pop(pull.remote_engine_id, None)
            if may_be_writing and pull.worker_urls:
                pull.pull_tasks_count += 1
                self._start(self._outwait_writes(pull))
        super()._handle_failed_recv(pull_metas, req_ids, sentence)

    async def _outwait_writes(self, pull: Wanted) -> None:
        """Keeps a failed request's blocks, since a late write would spoil their next owner's.

        The request itself has its error meanwhile.
        """
        deadline = time.monotonic() + write_timeout_seconds()
        writers = set(pull.worker_urls)
        while writers and time.monotonic() < deadline:
            writers = {url for url in writers if await knock(url) is not Peer.DEAD}
            await asyncio.sleep(1)  # Even a dead worker's last bytes may still be on their way.
        self._complete_pull_task(pull)
