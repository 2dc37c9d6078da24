"""Leaves steps that verified only placeholders out of the acceptance metrics, a request's own too.

Cause: vLLM counts such a step as a draft of which nothing was accepted, which lowers the mean
acceptance length. Remove when it skips drafts of no tokens.
"""

from typing import Any

from vllm.v1.metrics.stats import RequestSpecDecodeMetrics
from vllm.v1.spec_decode.metrics import SpecDecodingStats

observe = SpecDecodingStats.observe_draft_stats_per_req
observe_for_request = RequestSpecDecodeMetrics.observe


def _observe_real_drafts(
    self: SpecDecodingStats,
    num_draft_tokens: int,
    num_accepted_tokens: int,
    num_verified_tokens: int,
) -> None:
    if num_draft_tokens:
        observe(self, num_draft_tokens, num_accepted_tokens, num_verified_tokens)


def _observe_real_drafts_for_request(
    self: RequestSpecDecodeMetrics, num_draft_tokens: int, *args: Any, **kwargs: Any
) -> None:
    if num_draft_tokens:
        observe_for_request(self, num_draft_tokens, *args, **kwargs)


def apply() -> None:
    RequestSpecDecodeMetrics.observe = _observe_real_drafts_for_request
    SpecDecodingStats.observe_draft_stats_per_req = _observe_real_drafts
