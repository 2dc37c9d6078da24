"""Makes the default token budget hold a step of every sequence, with room for prefill.

Cause: EngineArgs fills in its default before any platform hook runs, and a hook cannot tell
that default from a user's value. Remove when vLLM's default allows for draft tokens.
"""

from typing import Any

from vllm.config import SpeculativeConfig
from vllm.engine.arg_utils import EngineArgs

from vllm_ascend.deployment.plan.model import PLAIN_DECODES, default_token_budget

create_speculative_config = EngineArgs.create_speculative_config
set_batch_defaults = EngineArgs._set_default_max_num_seqs_and_batched_tokens_args


def _remember_draft_tokens(self: EngineArgs, *args: Any, **kwargs: Any) -> SpeculativeConfig | None:
    config = create_speculative_config(self, *args, **kwargs)
    vars(self)["_draft_tokens"] = config.num_speculative_tokens if config else 0
    return config


def _set_batch_defaults(self: EngineArgs, *args: Any, **kwargs: Any) -> None:
    user_gave_budget = self.max_num_batched_tokens is not None
    set_batch_defaults(self, *args, **kwargs)
    draft_tokens = vars(self).pop("_draft_tokens")
    if user_gave_budget:
        return
    assert self.max_num_batched_tokens is not None and self.max_num_seqs is not None
    if draft_tokens or self.max_num_seqs > PLAIN_DECODES:
        self.max_num_batched_tokens = default_token_budget(
            self.max_num_batched_tokens, self.max_num_seqs, draft_tokens
        )


def apply() -> None:
    EngineArgs.create_speculative_config = _remember_draft_tokens
    EngineArgs._set_default_max_num_seqs_and_batched_tokens_args = _set_batch_defaults
