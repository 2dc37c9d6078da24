"""The host's copy of each request's computed length, kept exact with one read a step."""

import functools
import itertools
from collections.abc import Callable

import torch
from typing_extensions import override
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.worker.gpu.input_batch import InputBatch

from vllm_ascend.attention.lengths import Lengths, Once, from_host, start_read


class LengthLedger:
    """The lengths after rejection fix both this step's draft and the next step's target.

    The runner says which steps are real. Nothing is inferred from a batch's metadata.
    """

    def __init__(self, max_num_reqs: int) -> None:
        self._computed = [0] * max_num_reqs  # By request slot.
        self._in_flight: set[int] = set()
        self._read: Callable[[], list[list[int]]]
        self._batch: InputBatch | None = None
        self._dummy_batch: InputBatch | None = None
        self._slots: list[int] = []
        self._target: Lengths | None = None
        self._num_draft_passes = 0

    def admit(self, slot: int, num_computed_tokens: int) -> None:
        self._computed[slot] = num_computed_tokens
        self._in_flight.discard(slot)  # The pending read is about the slot's last occupant.

    def begin_step(self, batch: InputBatch) -> None:
        self._batch = batch
        self._slots = batch.idx_mapping_np.tolist()
        self._target = None
        self._num_draft_passes = 0

    def begin_dummy_step(self, batch: InputBatch | None) -> None:
        """A capture has no batch."""
        self._batch = None
        self._dummy_batch = batch
        self._num_draft_passes = 0

    def end_step(self, computed_on_device: torch.Tensor) -> None:
        """Call it once sampling has updated the device's lengths."""
        assert self._batch is not None
        if self._target is not None:
            self._target()  # EAGLE3 and MTP reuse these after the step, so fix them now.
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
        if batch is None:
            return from_host(common)

        def lengths() -> tuple[list[int], list[int]]:
            computed = self._settled()
            rows = batch.num_scheduled_tokens.tolist()
            kv_lens = [computed[slot] + new for slot, new in zip(self._slots, rows, strict=True)]
            return list(itertools.accumulate(rows)), kv_lens

        self._target = Once(lengths)
        return self._target

    def draft_lengths(self, common: CommonAttentionMetadata) -> Lengths:
        """For the draft's next pass, where vLLM builds metadata for each."""
        self._num_draft_passes += 1
        return Once(functools.partial(self.draft_pass_lengths, common, self._num_draft_passes))

    def draft_pass_lengths(
        self, common: CommonAttentionMetadata, num_passes: int
    ) -> tuple[list[int], list[int]]:
        """For a pass whose rows follow the accepted tokens and the rows of the passes before.

        DFlash and DSpark make one such pass. EAGLE3 and MTP make K - 1, of one row a request.
        `common` may be from a capture, so it gives only the batch's shape.
        """
        if self._batch is not None:
            computed = self._settled()
            contexts = [computed[slot] for slot in self._slots]
        elif self._dummy_batch is not None:  # Adaptive verification times these, with a context.
            num_reqs = min(self._dummy_batch.num_reqs, common.num_reqs)
            contexts = self._dummy_batch.seq_lens_cpu_upper_bound[:num_reqs].tolist()
        else:
            return from_host(common)()
        rows = common.max_query_len
        drafted = rows * num_passes
        kv_lens = [context + drafted for context in contexts]
        if max(kv_lens) > common.max_seq_len:
            kv_lens = [min(length, common.max_seq_len) for length in kv_lens]
        return list(range(rows, rows * len(kv_lens) + 1, rows)), kv_lens


class MultiModuleLedger(LengthLedger):
    """For MTP with several modules, whose passes all have the shape of the target's step.

    The later modules have cached keys of drafts. After a rejection, vLLM moves the request's rows
    back to replace those, as far as it has kept their inputs. This repeats that arithmetic.
    """

    def __init__(self, max_num_reqs: int, num_modules: int) -> None:
        super().__init__(max_num_reqs)
        self._max_kept = num_modules - 1
        self._kept = [0] * max_num_reqs  # vLLM's `num_cached_tokens`.
        self._draft: Lengths | None = None

    def _finish_draft(self) -> None:
        """Each step's count of kept inputs follows from the last, even if no layer asked for it."""
        if self._draft is not None:
            self._draft()

    @override
    def admit(self, slot: int, num_computed_tokens: int) -> None:
        self._finish_draft()
        super().admit(slot, num_computed_tokens)
        self._kept[slot] = 0

    @override
    def end_step(self, computed_on_device: torch.Tensor) -> None:
        assert self._batch is not None
        self._finish_draft()
        slots = self._slots
        query_lens = self._batch.num_scheduled_tokens.tolist()
        computed = self._settled()
        contexts = [computed[slot] for slot in slots]
        super().end_step(computed_on_device)

        def lengths() -> tuple[list[int], list[int]]:
            computed = self._settled()
            kv_lens = []
            for slot, context, query_len in zip(slots, contexts, query_lens, strict=True):
                accepted = computed[slot] - context
                moved_back = min(max(query_len - accepted - 1, 0), self._kept[slot])
                self._kept[slot] = min(moved_back + accepted, self._max_kept)
                kv_lens.append(context + query_len - moved_back)
            return list(itertools.accumulate(query_lens)), kv_lens

        self._draft = Once(lengths)

    @override
    def draft_lengths(self, common: CommonAttentionMetadata) -> Lengths:
        if self._batch is None:
            return from_host(common)
        assert self._draft is not None
        return self._draft
