"""Leaves steps that verified only placeholders out of the acceptance metrics.

Cause: vLLM counts such a step as a draft of which nothing was accepted, which lowers the mean
acceptance length. Remove when it skips drafts of no tokens.
"""

from vllm.v1.spec_decode.metrics import SpecDecodingStats

observe = SpecDecodingStats.observe_draft_stats_per_req


def _observe_real_drafts(
    self: SpecDecodingStats,
    num_draft_tokens: int,
    num_accepted_tokens: int,
    num_verified_tokens: int,
) -> None:
    if num_draft_tokens:
        observe(self, num_draft_tokens, num_accepted_tokens, num_verified_tokens)


def apply() -> None:
    SpecDecodingStats.observe_draft_stats_per_req = _observe_real_drafts
