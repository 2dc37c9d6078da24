"""A new request with one prompt token left is padded with drafts that nobody proposed.

vLLM 0.36.0 rejects them, but counts them in its metrics and lets them claim adaptive budget.
"""

from vllm.v1.worker.gpu.spec_decode.adaptive_verification import AdaptiveVerificationManager
from vllm.v1.worker.gpu.states import RequestState

NO_DRAFT = -1


def deny_budget(slot: int, adaptive: AdaptiveVerificationManager) -> None:
    adaptive.clear_confidence(slot)  # From patches/adaptive_confidence.py.


def leave_uncounted(slot: int, requests: RequestState) -> None:
    """Call it after the step's input ids are copied from these, since -1 has no embedding."""
    requests.draft_tokens[slot].fill_(NO_DRAFT)
