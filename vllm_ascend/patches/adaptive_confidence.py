"""Lets the runner take away the confidence that a new request starts with.

Cause: adaptive verification gives every new request full confidence, even in drafts that are only
placeholders, and keeps it in private state. Remove when placeholders start with none.
"""

from vllm.v1.worker.gpu.spec_decode.adaptive_verification import AdaptiveVerificationManager


def _clear_confidence(self: AdaptiveVerificationManager, slot: int) -> None:
    self._stale_confidences[self._stale_idx].np[slot] = 0  # This is the host's copy.
    self._confidence_probs[slot].zero_()


def apply() -> None:
    AdaptiveVerificationManager.clear_confidence = _clear_confidence  # type: ignore[attr-defined]
