"""A new request with one prompt token left is padded with drafts that nobody proposed."""

from vllm.v1.worker.gpu.spec_decode.adaptive_verification import AdaptiveVerificationManager
from vllm.v1.worker.gpu.states import RequestState

NO_DRAFT = -1


def disarm_placeholders(
    slot: int, requests: RequestState, adaptive: AdaptiveVerificationManager | None
) -> None:
    """vLLM 0.36.0 starts a request with drafts of token 0, at full confidence.

    They would be counted, sometimes accepted, and given the adaptive budget first.
    """
    requests.draft_tokens[slot].fill_(NO_DRAFT)
    if adaptive is not None:
        adaptive._stale_confidences[adaptive._stale_idx].np[slot] = 0
        adaptive._confidence_probs[slot].zero_()
