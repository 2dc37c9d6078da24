"""Optional outputs of the sampler whose vLLM kernels do not compile, on vendor operators."""

import torch
from vllm.v1.worker.gpu.sample.output import MAX_COMPACT_SUPPORT


def count_nans(logits: torch.Tensor) -> torch.Tensor:
    return logits.isnan().sum(dim=-1, dtype=torch.int32)


def fill_logprob_token_ids(
    out_token_ids_ptr: torch.Tensor,
    out_token_ids_stride: int,
    out_valid_mask_ptr: torch.Tensor,
    out_valid_mask_stride: int,
    sampled_token_ids_ptr: torch.Tensor,
    topk_indices_ptr: torch.Tensor,
    topk_indices_stride: int,
    expanded_idx_mapping_ptr: torch.Tensor,
    num_per_req_token_ids_ptr: torch.Tensor,
    per_req_token_ids_ptr: torch.Tensor,
    per_req_token_ids_stride: int,
    NUM_TOPK: int,
    PADDED_COLS: int,
) -> None:
    """Each row's sampled token, then the ids that its request chose, or else its top ones."""
    token_ids, valid, chosen_ids = out_token_ids_ptr, out_valid_mask_ptr, per_req_token_ids_ptr
    # vLLM's grid reads one state for each row. Adaptive verification hands over more.
    states, width = expanded_idx_mapping_ptr[: len(token_ids)], token_ids.shape[1] - 1
    counts = num_per_req_token_ids_ptr[states].unsqueeze(1)
    chosen = torch.nn.functional.pad(chosen_ids[states], (0, width - chosen_ids.shape[1]))
    if NUM_TOPK:
        top = torch.nn.functional.pad(topk_indices_ptr, (0, width - NUM_TOPK))
        chosen = torch.where(counts > 0, chosen, top)
    filled = torch.arange(width, device=valid.device) < counts.masked_fill(counts == 0, NUM_TOPK)
    token_ids[:, 0] = sampled_token_ids_ptr
    token_ids[:, 1:] = chosen * filled
    valid[:, 0].fill_(True)
    valid[:, 1:] = filled


def compact_sampling_mask(
    logits: torch.Tensor,
    cu_num_logits: torch.Tensor,
    num_sampled_tokens: torch.Tensor,
    max_num_kept: int,
    rows_per_request: int,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The tokens left to each sampled row: the first ids, one bit for each, and their count."""
    device, vocab_size = logits.device, logits.shape[1]
    slots = torch.arange(rows_per_request, device=device)
    is_sampled = (slots < num_sampled_tokens.unsqueeze(1)).flatten()
    rows = (cu_num_logits[: len(num_sampled_tokens), None] + slots).flatten() * is_sampled
    kept = logits.isfinite()[rows] & is_sampled.unsqueeze(1)

    # Floats, because the vendor's top-k is native only for them. Ids are far below 2**24.
    countdown = torch.arange(vocab_size, 0, -1, dtype=torch.float32, device=device)
    width = min(max_num_kept, vocab_size, MAX_COMPACT_SUPPORT)
    token_ids = (kept * countdown).topk(width).indices.to(torch.int32)

    octets = torch.nn.functional.pad(kept.to(torch.uint8), (0, -vocab_size % 8))
    packed = torch.zeros_like(octets[:, ::8])
    for bit in range(8):
        packed.add_(octets[:, bit::8], alpha=1 << bit)
    return token_ids, packed, kept.sum(dim=1, dtype=torch.int32)
