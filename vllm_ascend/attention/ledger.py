"""The host's copy of each request's computed length, kept exact with one read a step."""

import itertools
import operator
from collections.abc import Callable

import numpy as np
import torch
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.worker.gpu.input_batch import InputBatch

from vllm_ascend.attention.lengths import Lengths, Once, from_host, start_read


class LengthLedger:
    """The lengths after rejection fix both this step's draft and the next step's target."""

    def __init__(self, max_num_reqs: int) -> None:
        self._computed = np.zeros(max_num_reqs, dtype=np.int64)  # By request slot.
        self._in_flight = np.zeros(max_num_reqs, dtype=bool)
        self._read: Callable[[], list[np.ndarray]] | None = None
        self._batch: InputBatch | None = None
        self._target: Lengths | None = None

    def admit(self, slot: int, num_computed_tokens: int) -> None:
        self._computed[slot] = num_computed_tokens
        self._in_flight[slot] = False  # The pending read is about the slot's last occupant.

    def begin_step(self, batch: InputBatch) -> None:
        self._batch, self._target = batch, None

    def end_step(self, computed_on_device: torch.Tensor) -> None:
        """Call it once sampling has updated the device's lengths."""
        assert self._batch is not None
        if self._target is not None:
            self._target()  # EAGLE3 reuses these after the step, so they must be fixed by now.
        slots = self._batch.idx_mapping_np
        computed = self._settled()
        if self._batch.num_draft_tokens_per_req is None:  # Nothing can have been rejected.
            computed[slots] += self._batch.num_scheduled_tokens
        else:
            self._in_flight[slots] = True
            self._read = start_read(computed_on_device)

    def _settled(self) -> np.ndarray:
        if self._read is not None:
            np.copyto(self._computed, self._read()[0], where=self._in_flight)
            self._in_flight[:] = False
            self._read = None
        return self._computed

    def target_lengths(self, common: CommonAttentionMetadata) -> Lengths:
        batch = self._batch
        if batch is None or common.req_idx is not batch.idx_mapping_np:  # A dummy batch.
            return from_host(common)
        self._target = Once(lambda: self._lengths_with(batch, batch.num_scheduled_tokens.tolist()))
        return self._target

    def draft_lengths(self, common: CommonAttentionMetadata, batch: InputBatch) -> Lengths:
        """For a block of queries that follows each request of `batch`."""

        def lengths() -> tuple[list[int], list[int]]:
            ends, kv_lens = self._lengths_with(batch, [common.max_query_len] * batch.num_reqs)
            return ends, [min(length, common.max_seq_len) for length in kv_lens]

        return Once(lengths) if batch is self._batch else from_host(common)

    def _lengths_with(self, batch: InputBatch, rows: list[int]) -> tuple[list[int], list[int]]:
        computed = self._settled()[batch.idx_mapping_np].tolist()
        return list(itertools.accumulate(rows)), list(map(operator.add, computed, rows))
