"""The integers that a kernel can load from each tensor, by the name of its parameter.

No analysis of one kernel could find these. A tensor that is not listed may hold any value of its
type, so int32 arithmetic on what it holds fails the check until it is listed here.
"""

from tools.kernel_check.step import BLOCK_SIZE, MODEL_LEN, REQUESTS, TOKENS, VOCAB

# 128 GiB, which is a whole A3 card, in the smallest pages: one layer's 16 KiB.
BLOCKS = (128 << 30) // (16 << 10)
# The rows of logits of one request. vLLM verifies at most 128 drafts.
ROWS = 129

_LARGEST = {
    """idx_mapping expanded_idx_mapping batch_idx_to_req_idx req_ids requests write_indices
    gathered_src_indices draft_logits_row_mapping logits_cache_row_mapping""": REQUESTS - 1,
    """num_sampled num_rejected num_accepted_tokens accepted rejected_step expanded_local_pos
    logits_cache_col current_draft_step token_bias state_conv_widths capacities""": ROWS,
    "cu_num_logits local_cu_num_logits logit_starts logits_indices": REQUESTS * ROWS,
    "query_start_loc target_query_start_loc steps": TOKENS,
    """pos positions target_positions sample_src_positions indices offsets starts ends lengths
    seq_lens target_seq_lens kv_lens prompt_len prefill_len prefill_lens total_len trace_len
    num_computed_tokens max_model_len cached_scan_pos cached_last_start cached_last_end
    sliding_window_reach num_blocks write_starts bad_word_offsets output_bin_counts state_idx
    selected""": MODEL_LEN,
    "write_cu_lens": REQUESTS * MODEL_LEN,
    # A sharded sampler's `gathered` holds token ids and counts of them.
    """all_token_ids last_sampled last_sampled_tokens next_prefill_tokens sampled_tokens
    draft_tokens drafts draft_sampled target_local_argmax gathered""": VOCAB,
    "block_table *block_table_ptrs table window_table entry_table index_table state_table": BLOCKS,
}
# Any of them may also hold -1, which marks padding.
_BOUNDS = {name: (-1, largest) for names, largest in _LARGEST.items() for name in names.split()}
# DeepSeek-V4's entries have larger blocks, but are found by block table and never by slot.
_BOUNDS["block_sizes"] = (1, BLOCK_SIZE)

# These hold bits and not numbers, so what is stored in them may have wrapped.
BIT_FIELDS = {"words"}
# The largest integer that each of these kernels converts from a float.
FROM_FLOATS = {
    "verification_kernel": VOCAB,  # Where a segment of logits starts.
    "_bilinear_pos_embed_kernel": 256,  # A row or column of a tower's learned positions.
}


def bounds(parameter: str) -> tuple[int, int] | None:
    """`*name` is what an address in `name` leads to."""
    return _BOUNDS.get(parameter.removesuffix("_ptr"))
