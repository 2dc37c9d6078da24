"""The host's copy of each request's computed length, kept exact with one read a step."""

import itertools
from collections.abc import Callable

import torch
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.worker.gpu.input_batch import InputBatch

from vllm_ascend.attention.lengths import Lengths, Once, from_host, start_read


class LengthLedger:
    """The lengths after rejection fix both this step's draft and the next step's target."""

    def __init__(self, max_num_reqs: int) -> None:
        self._computed = [0] * max_num_reqs  # By request slot.
        self._in_flight: set[int] = set()
        self._read: Callable[[], list[list[int]]]
        self._batch: InputBatch | None = None
        self._slots: list[int] = []
        self._target: Lengths | None = None

    def admit(self, slot: int, num_computed_tokens: int) -> None:
        self._computed[slot] = num_computed_tokens
        self._in_flight.discard(slot)  # The pending read is about the slot's last occupant.

    def begin_step(self, batch: InputBatch) -> None:
        self._batch, self._slots, self._target = batch, batch.idx_mapping_np.tolist(), None

    def end_step(self, computed_on_device: torch.Tensor) -> None:
        """Call it once sampling has updated the device's lengths."""
        assert self._batch is not None
        if self._target is not None:
            self._target()  # EAGLE3 reuses these after the step, so they must be fixed by now.
        computed = self._settled()
        if self._batch.num_draft_tokens_per_req is None:  # Nothing can have been rejected.
            scheduled = self._batch.num_scheduled_tokens.tolist()
            for slot, rows in zip(self._slots, scheduled, strict=True):
                computed[slot] += rows
        else:
            self._in_flight.update(self._slots)
            self._read = start_read(computed_on_device)

    def _settled(self) -> list[int]:
        if self._in_flight:
            (on_device,) = self._read()
            for slot in self._in_flight:
                self._computed[slot] = on_device[slot]
            self._in_flight.clear()
        return self._computed

    def target_lengths(self, common: CommonAttentionMetadata) -> Lengths:
        batch = self._batch
        if batch is None or common.req_idx is not batch.idx_mapping_np:  # A dummy batch.
            return from_host(common)
        self._target = Once(lambda: self._lengths_with(batch.num_scheduled_tokens.tolist()))
        return self._target

    def draft_lengths(self, common: CommonAttentionMetadata, batch: InputBatch) -> Lengths:
        """For a block of queries that follows each request of `batch`."""

        def lengths() -> tuple[list[int], list[int]]:
            ends, kv_lens = self._lengths_with([common.max_query_len] * batch.num_reqs)
            return ends, [min(length, common.max_seq_len) for length in kv_lens]

        return Once(lengths) if batch is self._batch else from_host(common)

    def _lengths_with(self, rows: list[int]) -> tuple[list[int], list[int]]:
        computed = self._settled()
        kv_lens = [computed[slot] + new for slot, new in zip(self._slots, rows, strict=True)]
        return list(itertools.accumulate(rows)), kv_lens
