"""A new request with one prompt token left is padded with drafts that nobody proposed.

vLLM 0.36.0 rejects them, but counts them in its metrics and lets them claim adaptive budget.
"""

from vllm.v1.worker.gpu.spec_decode.adaptive_verification import AdaptiveVerificationManager
from vllm.v1.worker.gpu.states import RequestState

NO_DRAFT = -1


def deny_budget(slot: int, adaptive: AdaptiveVerificationManager) -> None:
    """A new request starts at full confidence, on the host and on the device."""
    adaptive._stale_confidences[adaptive._stale_idx].np[slot] = 0
    adaptive._confidence_probs[slot].zero_()


def leave_uncounted(slot: int, requests: RequestState) -> None:
    """Call it after the step's input ids are copied from these, since -1 has no embedding."""
    requests.draft_tokens[slot].fill_(NO_DRAFT)
