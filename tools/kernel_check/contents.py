"""The integers that a kernel can load from each tensor, by the name of its parameter.

No analysis of one kernel could find these. A tensor that is not listed may hold any value of its
type, so int32 arithmetic on what it holds fails the check until it is listed here. A name is listed
without its `_ptr`, and `*name` is what an address in `name` leads to.
"""

from tools.kernel_check.step import BLOCK_SIZE, MODEL_LEN, REQUESTS, TOKENS, VOCAB

# 128 GiB, which is a whole A3 card, in the smallest pages: one layer's 16 KiB.
BLOCKS = (128 << 30) // (16 << 10)
# The rows of logits of one request. vLLM verifies at most 128 drafts.
ROWS = 129
PADDING = -1

_BOUNDS = {
    # The index of a request.
    "batch_idx_to_req_idx": (PADDING, REQUESTS - 1),
    "draft_logits_row_mapping": (PADDING, REQUESTS - 1),
    "expanded_idx_mapping": (PADDING, REQUESTS - 1),
    "gathered_src_indices": (PADDING, REQUESTS - 1),
    "idx_mapping": (PADDING, REQUESTS - 1),
    "logits_cache_row_mapping": (PADDING, REQUESTS - 1),
    "req_ids": (PADDING, REQUESTS - 1),
    "token_to_req": (PADDING, REQUESTS - 1),
    "write_indices": (PADDING, REQUESTS - 1),
    # One of a request's rows of logits, or a count of them.
    "capacities": (PADDING, ROWS),
    "current_draft_step": (PADDING, ROWS),
    "expanded_local_pos": (PADDING, ROWS),
    "logits_cache_col": (PADDING, ROWS),
    "lookup_ends": (PADDING, ROWS),
    "num_accepted_tokens": (PADDING, ROWS),
    "num_cached_tokens": (PADDING, ROWS),
    "num_rejected": (PADDING, ROWS),
    "num_sampled": (PADDING, ROWS),
    "rejected_step": (PADDING, ROWS),
    "state_conv_widths": (PADDING, ROWS),
    "token_bias": (PADDING, ROWS),
    # One of a step's rows of logits.
    "cu_num_logits": (PADDING, REQUESTS * ROWS),
    "local_cu_num_logits": (PADDING, REQUESTS * ROWS),
    "logits_indices": (PADDING, REQUESTS * ROWS),
    # One of a step's tokens.
    "chunk_offsets": (PADDING, TOKENS),
    "chunk_starts": (PADDING, TOKENS),
    "last_token_indices": (PADDING, TOKENS),
    "query_ends": (PADDING, TOKENS),
    "query_start_loc": (PADDING, TOKENS),
    "steps": (PADDING, TOKENS),
    "target_query_start_loc": (PADDING, TOKENS),
    "tile_offsets": (PADDING, TOKENS),
    # A count of tokens, each once for each of its experts.
    "num_used_rows": (0, TOKENS * 16),
    # A position in a request, or a length.
    "bad_word_offsets": (PADDING, MODEL_LEN),
    "cached_last_end": (PADDING, MODEL_LEN),
    "cached_last_start": (PADDING, MODEL_LEN),
    "cached_scan_pos": (PADDING, MODEL_LEN),
    "ends": (PADDING, MODEL_LEN),
    "indices": (PADDING, MODEL_LEN),
    "kv_lens": (PADDING, MODEL_LEN),
    "match_ends": (PADDING, MODEL_LEN),
    "max_model_len": (PADDING, MODEL_LEN),
    "num_blocks": (PADDING, MODEL_LEN),
    "num_computed_tokens": (PADDING, MODEL_LEN),
    "offsets": (PADDING, MODEL_LEN),
    "output_bin_counts": (PADDING, MODEL_LEN),
    "own_keys": (PADDING, MODEL_LEN),
    "pos": (PADDING, MODEL_LEN),
    "positions": (PADDING, MODEL_LEN),
    "ranking": (PADDING, MODEL_LEN),
    "prefill_len": (PADDING, MODEL_LEN),
    "prefill_lens": (PADDING, MODEL_LEN),
    "prompt_len": (PADDING, MODEL_LEN),
    "sample_src_positions": (PADDING, MODEL_LEN),
    "seq_lens": (PADDING, MODEL_LEN),
    "sliding_window_reach": (PADDING, MODEL_LEN),
    "starts": (PADDING, MODEL_LEN),
    "state_idx": (PADDING, MODEL_LEN),
    "target_positions": (PADDING, MODEL_LEN),
    "target_seq_lens": (PADDING, MODEL_LEN),
    "topk_indices": (PADDING, MODEL_LEN),
    "total_len": (PADDING, MODEL_LEN),
    "trace_len": (PADDING, MODEL_LEN),
    "write_starts": (PADDING, MODEL_LEN),
    # A position in all requests together.
    "write_cu_lens": (PADDING, REQUESTS * MODEL_LEN),
    # A token id. A sharded sampler's `gathered` also holds counts of them.
    "all_token_ids": (PADDING, VOCAB),
    "cached_draft_input_ids": (PADDING, VOCAB),
    "draft_sampled": (PADDING, VOCAB),
    "draft_tokens": (PADDING, VOCAB),
    "drafts": (PADDING, VOCAB),
    "gathered": (PADDING, VOCAB),
    "last_sampled": (PADDING, VOCAB),
    "last_sampled_tokens": (PADDING, VOCAB),
    "next_prefill_tokens": (PADDING, VOCAB),
    "sampled_tokens": (PADDING, VOCAB),
    "target_local_argmax": (PADDING, VOCAB),
    # A block of the cache.
    "*block_table_ptrs": (PADDING, BLOCKS),
    "block_table": (PADDING, BLOCKS),
    "entry_block_table": (PADDING, BLOCKS),
    "index_block_table": (PADDING, BLOCKS),
    "state_block_table": (PADDING, BLOCKS),
    "swa_block_table": (PADDING, BLOCKS),
    "slot_mapping": (PADDING, BLOCKS * BLOCK_SIZE),  # A token's place in one.
    # DeepSeek-V4's entries have larger blocks, but are found by block table and never by slot.
    "block_sizes": (1, BLOCK_SIZE),
}

# These hold bits and not numbers, so what is stored in them may have wrapped.
BIT_FIELDS = {"words"}
# The largest integer that each of these kernels converts from a float.
FROM_FLOATS = {
    "bound_race_kernel": 17 << 16,  # A column's census.
    "_bilinear_pos_embed_kernel": 256,  # A row or column of a tower's learned positions.
}


def bounds(parameter: str) -> tuple[int, int] | None:
    """The least and the greatest value, if they are known."""
    return _BOUNDS.get(parameter.removesuffix("_ptr"))
