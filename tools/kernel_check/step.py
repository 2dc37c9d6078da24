"""The tensors of a full decode step at the largest real sizes, under vLLM's names for them."""

import inspect
from collections.abc import Callable
from typing import TypeVar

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
EPS = 1e-6
META = torch.device("meta")

Result = TypeVar("Result")


def tensor(dtype: torch.dtype, *shape: int) -> torch.Tensor:
    """A tensor with no memory behind it."""
    return torch.empty(shape, dtype=dtype, device=META)


class Step:
    """Calls vLLM's own launch code, so that tile sizes and flags are its and not a copy."""

    def __init__(self, drafts: int, logits_dtype: torch.dtype = float32) -> None:
        num_logits = REQUESTS * (drafts + 1)
        self.drafts = self.num_speculative_steps = drafts
        self.num_query_per_req = self.max_expand_len = drafts + 1
        self.num_logits = self.total_num_logits = num_logits
        self.num_reqs = self.max_num_reqs = REQUESTS
        self.num_tokens = self.max_num_tokens = TOKENS
        self.max_model_len = MODEL_LEN
        self.num_scheduled_tokens = torch.full((REQUESTS,), drafts + 1)
        self.input_batch = self.input_buffers = self

        # Each request's state.
        self.seq_lens = tensor(int32, REQUESTS)
        self.prefill_len = tensor(int32, REQUESTS)
        self.prompt_len = tensor(int32, REQUESTS)
        self.total_len = tensor(int32, REQUESTS)
        self.num_computed_tokens = tensor(int32, REQUESTS)
        self.num_sampled = tensor(int32, REQUESTS)
        self.num_rejected = tensor(int32, REQUESTS)
        self.num_bad_words = tensor(int32, REQUESTS)
        self.num_allowed_token_ids = tensor(int32, REQUESTS)
        self.num_logit_bias = tensor(int32, REQUESTS)
        self.min_lens = tensor(int32, REQUESTS)
        self.num_stop_token_ids = tensor(int32, REQUESTS)
        self.restore_when_all_masked = tensor(int32, REQUESTS)
        self.thinking_token_budget = tensor(int32, REQUESTS)
        self.cached_last_start = tensor(int32, REQUESTS)
        self.cached_last_end = tensor(int32, REQUESTS)
        self.cached_scan_pos = tensor(int32, REQUESTS)
        self.trace_len = tensor(int32, REQUESTS)
        self.capacities = tensor(int32, REQUESTS)
        self.idx_mapping = tensor(int64, REQUESTS)
        self.req_ids = tensor(int64, REQUESTS)
        self.seed = tensor(int64, REQUESTS)
        self.seeds = tensor(int64, REQUESTS)
        self.input_seeds = tensor(int64, REQUESTS)
        self.last_sampled = tensor(int64, REQUESTS)
        self.last_sampled_tokens = tensor(int64, REQUESTS)
        self.last_token_indices = tensor(int64, REQUESTS)
        self.sample_src_positions = tensor(int64, REQUESTS)
        self.current_draft_step = tensor(int64, REQUESTS)
        self.temperature = tensor(float32, REQUESTS)
        self.input_temperature = tensor(float32, REQUESTS)
        self.min_p = tensor(float32, REQUESTS)
        self.repetition_penalty = tensor(float32, REQUESTS)
        self.frequency_penalty = tensor(float32, REQUESTS)
        self.presence_penalty = tensor(float32, REQUESTS)
        self.query_start_loc = tensor(int32, REQUESTS + 1)
        self.cu_num_logits = tensor(int32, REQUESTS + 1)
        self.all_token_ids = tensor(int32, REQUESTS, MODEL_LEN)
        self.trace_token_ids = tensor(int32, REQUESTS, MODEL_LEN)
        self.allowed_token_ids = tensor(int32, REQUESTS, 1024)
        self.logit_bias_token_ids = tensor(int32, REQUESTS, 1024)
        self.bad_word_token_ids = tensor(int32, REQUESTS, 1024)
        self.stop_token_ids = tensor(int32, REQUESTS, 128)
        self.bad_word_offsets = tensor(int32, REQUESTS, 128)
        self.logit_bias = tensor(float32, REQUESTS, 1024)
        self.output_bin_counts = tensor(int32, REQUESTS, VOCAB)
        self.prompt_bin_mask = tensor(int32, REQUESTS, VOCAB // 32)
        self.block_table = tensor(int32, REQUESTS, MODEL_LEN // BLOCK_SIZE)
        self.next_prefill_tokens = tensor(int32, 1, REQUESTS)

        # Each row of logits.
        self.input_ids = tensor(int32, num_logits)
        self.token_ids = tensor(int32, num_logits)
        self.draft_sampled = tensor(int32, num_logits)
        self.expanded_local_pos = tensor(int32, num_logits)
        self.survival = tensor(int32, num_logits)
        self.expanded_idx_mapping = tensor(int64, num_logits)
        self.pos = tensor(int64, num_logits)
        self.positions = tensor(int64, num_logits)
        self.logits_indices = tensor(int64, num_logits)
        self.sampled_token_ids = tensor(int64, num_logits)
        self.query_slot_mapping = tensor(int64, num_logits)
        self.context_positions = tensor(int64, num_logits)
        self.context_slot_mapping = tensor(int64, num_logits)
        self.sample_indices = tensor(int64, num_logits)
        self.sample_pos = tensor(int64, num_logits)
        self.sample_idx_mapping = tensor(int64, num_logits)
        self.logits = tensor(logits_dtype, num_logits, VOCAB)
        self.target_logits = tensor(logits_dtype, num_logits, VOCAB)
        self.is_padding = tensor(torch.bool, TOKENS)

        # Drafts, and what verifying them gives.
        self.draft_tokens = tensor(int64, REQUESTS, drafts)
        self.draft_tokens_out = tensor(int64, REQUESTS, drafts)
        self.output_draft_tokens = tensor(int64, REQUESTS, drafts)
        self.sampled = tensor(int64, REQUESTS, drafts + 1)
        self.sampled_tokens = tensor(int64, REQUESTS, drafts + 1)
        self.confidence_probs = tensor(float32, REQUESTS, drafts)
        self.hidden_states = tensor(bfloat16, REQUESTS, 5120)
        self.next_input_hidden_states = tensor(bfloat16, REQUESTS, 5120)

    def call(self, function: Callable[..., Result], /, **given: object) -> Result:
        """Call `function`, taking the required arguments that are not `given` from this step."""
        # vLLM's dispatcher wraps the functions that we replace.
        signature = inspect.signature(getattr(function, "func", function))
        for name, parameter in signature.parameters.items():
            is_named = parameter.kind is not parameter.VAR_KEYWORD
            if is_named and name not in given and parameter.default is parameter.empty:
                given[name] = getattr(self, name)
        return function(**given)
