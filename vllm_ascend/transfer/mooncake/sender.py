"""A prefill server's worker, which checks each pull and writes the blocks."""

import asyncio
import time
from typing import Any

import msgspec
import zmq.asyncio
from typing_extensions import override
from vllm.distributed.kv_transfer.kv_connector.v1.mooncake.mooncake_connector import (
    MooncakeConnectorWorker,
    MooncakeXferMetadata,
    MooncakeXferResponse,
    SendBlockMeta,
    TransferRegion,
)

from vllm_ascend.transfer.mooncake import handshake, regions
from vllm_ascend.transfer.mooncake.handshake import Pull

# Some proxies ask both servers at once, so a pull may be this far ahead of its request. vLLM would
# wait for eight minutes, in one of its twenty tasks.
ARRIVAL_SECONDS = 10
GIVEN_UP = 0.0  # As the end of a lease, long past.


class Sender(MooncakeConnectorWorker):
    """All but the constructor runs in the thread of vLLM's `sender_loop`."""

    description: dict[str, str]
    regions: list[TransferRegion]

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._xfer_meta_decoder = msgspec.msgpack.Decoder(Pull)

    @override
    async def register_worker_with_bootstrap(self) -> None:
        """A dense model's first data-parallel rank, which has the server, may still be loading.

        vLLM gives up after three seconds. Its caller's deadline, of minutes, ends this.
        """
        while True:
            try:
                return await super().register_worker_with_bootstrap()
            except RuntimeError:
                continue

    @override
    async def send_kv_to_decode(
        self, identity: bytes, sock: zmq.asyncio.Socket, meta: MooncakeXferMetadata
    ) -> None:
        assert isinstance(meta, Pull)
        wanted = [
            self.reqs_need_send.setdefault(transfer_id, self._unknown(transfer_id))
            for transfer_id, _ in meta.req_blocks.values()
            if transfer_id not in self._expired_transfer_ids
        ]
        has_layout = bool(meta.kv_caches_base_addr)
        if has_layout and (sentence := handshake.mismatch(self.description, meta.description)):
            for held in wanted:
                await _give_up(held)
            raise ValueError(sentence)  # vLLM sends it to the decode server.
        await super().send_kv_to_decode(identity, sock, meta)

    def _unknown(self, transfer_id: str) -> SendBlockMeta:
        return SendBlockMeta(
            p_req_id="",
            transfer_id=transfer_id,
            local_block_ids=[],
            ready=asyncio.Event(),
            expire_time=time.perf_counter() + ARRIVAL_SECONDS,
        )

    @override
    def _renew_kv_leases(self, transfer_ids: list[str]) -> MooncakeXferResponse:
        """Not for a request that has yet to come, and may never; nor for a refused pull's."""
        entries = filter(None, map(self.reqs_need_send.get, transfer_ids))
        alive = [held for held in entries if held.p_req_id and held.expire_time != GIVEN_UP]
        return super()._renew_kv_leases([held.transfer_id for held in alive])

    @override
    def _prepare_transfer_regions(
        self, meta: MooncakeXferMetadata, *, is_pull: bool = False
    ) -> tuple[list[TransferRegion], list[TransferRegion], str | None]:
        assert isinstance(meta, Pull)
        paired = regions.pair(self.regions, meta.regions)
        self._remember_peer_layout(meta, paired)
        return paired

    @override
    async def _build_transfer_params(
        self,
        ready_reqs: list[tuple[str, SendBlockMeta]],
        agent_meta: MooncakeXferMetadata,
        *args: Any,
    ) -> tuple[Any, Any, Any, list[str], str | None]:
        """Another prompt's blocks would fit, and give a fluent answer to that one."""
        assert isinstance(agent_meta, Pull)
        matching = []
        refused = []
        for req_id, held in ready_reqs:
            only_releases = not any(agent_meta.req_blocks[req_id][1])
            if only_releases or held.kv_checksums == agent_meta.prompt_digests[req_id]:
                matching.append((req_id, held))
            else:
                refused.append(req_id)
                await _give_up(held)
        sources, targets, lengths, failed, reason = await super()._build_transfer_params(
            matching, agent_meta, *args
        )
        if refused:
            reason = handshake.OTHER_PROMPT
        return sources, targets, lengths, failed + refused, reason

    @override
    def _drop_transfer(self, transfer_id: str, *, abort: bool = False) -> SendBlockMeta | None:
        """Fails the pulls that wait for it, and any that come later. vLLM lets them time out."""
        dropped = super()._drop_transfer(transfer_id, abort=abort)
        if dropped is not None:
            dropped.ready.set()
            self._expired_transfer_ids[transfer_id] = time.perf_counter()
        return dropped


async def _give_up(held: SendBlockMeta) -> None:
    """vLLM then frees the blocks within a second."""
    await held.ready.wait()  # A pull may overtake the blocks, whose arrival starts a new lease.
    held.expire_time = GIVEN_UP
