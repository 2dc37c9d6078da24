"""The tensors of a full decode step at the largest real sizes, under vLLM's names for them."""

import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import bfloat16, float32, int32, int64

# The largest published vocabulary (Gemma 3's) and context, and vLLM's largest default batch. A step
# holds a whole prompt of 128k tokens where chunked prefill is off.
VOCAB = 262_208
MODEL_LEN = 1 << 20
REQUESTS = 1024
TOKENS = 1 << 17
HEAD_SIZE = 128
BLOCK_SIZE = 128
META = torch.device("meta")


def tensor(dtype: torch.dtype, *shape: int) -> torch.Tensor:
    """A tensor with no memory behind it."""
    return torch.empty(shape, dtype=dtype, device=META)


class Step(SimpleNamespace):
    """Calls vLLM's own launch code, so that tile sizes and flags are its and not a copy."""

    def __init__(self, drafts: int, logits_dtype: torch.dtype = float32) -> None:
        rows = REQUESTS * (drafts + 1)
        tensors = {
            """seq_lens prefill_len prompt_len total_len num_computed_tokens num_sampled
            num_rejected num_bad_words num_allowed_token_ids num_logit_bias min_lens
            num_stop_token_ids restore_when_all_masked thinking_token_budget cached_last_start
            cached_last_end cached_scan_pos trace_len capacities""": (int32, REQUESTS),
            """idx_mapping req_ids seed seeds input_seeds last_sampled last_sampled_tokens
            last_token_indices sample_src_positions current_draft_step""": (int64, REQUESTS),
            """temperature input_temperature min_p repetition_penalty frequency_penalty
            presence_penalty""": (float32, REQUESTS),
            "query_start_loc cu_num_logits": (int32, REQUESTS + 1),
            "input_ids token_ids draft_sampled expanded_local_pos survival": (int32, rows),
            """expanded_idx_mapping pos positions logits_indices sampled_token_ids
            query_slot_mapping context_positions context_slot_mapping sample_indices sample_pos
            sample_idx_mapping""": (int64, rows),
            "logits target_logits": (logits_dtype, rows, VOCAB),
            "all_token_ids trace_token_ids": (int32, REQUESTS, MODEL_LEN),
            "allowed_token_ids logit_bias_token_ids bad_word_token_ids": (int32, REQUESTS, 1024),
            "stop_token_ids bad_word_offsets": (int32, REQUESTS, 128),
            "logit_bias": (float32, REQUESTS, 1024),
            "output_bin_counts": (int32, REQUESTS, VOCAB),
            "prompt_bin_mask": (int32, REQUESTS, VOCAB // 32),
            "block_table": (int32, REQUESTS, MODEL_LEN // BLOCK_SIZE),
            "next_prefill_tokens": (int32, 1, REQUESTS),
            "draft_tokens draft_tokens_out output_draft_tokens": (int64, REQUESTS, drafts),
            "sampled sampled_tokens": (int64, REQUESTS, drafts + 1),
            "confidence_probs": (float32, REQUESTS, drafts),
            "hidden_states next_input_hidden_states": (bfloat16, REQUESTS, 5120),
            "is_padding": (torch.bool, TOKENS),
        }
        super().__init__(
            **{name: tensor(*kind) for names, kind in tensors.items() for name in names.split()},
            drafts=drafts,
            num_speculative_steps=drafts,
            num_query_per_req=drafts + 1,
            max_expand_len=drafts + 1,
            num_logits=rows,
            total_num_logits=rows,
            num_reqs=REQUESTS,
            max_num_reqs=REQUESTS,
            num_tokens=TOKENS,
            max_num_tokens=TOKENS,
            max_model_len=MODEL_LEN,
            num_scheduled_tokens=torch.full((REQUESTS,), drafts + 1),
        )
        self.input_batch = self.input_buffers = self

    def call(self, function: Callable[..., Any], /, **given: Any) -> Any:
        """Call `function`, taking the required arguments that are not `given` from this step."""
        # vLLM's dispatcher wraps the functions that we replace.
        signature = inspect.signature(getattr(function, "func", function))
        for name, parameter in signature.parameters.items():
            is_named = parameter.kind is not parameter.VAR_KEYWORD
            if is_named and name not in given and parameter.default is parameter.empty:
                given[name] = getattr(self, name)
        return function(**given)
