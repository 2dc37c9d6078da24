"""What runs on the vendor's operators, where vLLM's kernel does not compile or is slow here."""

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm.model_executor.models.utils import _flatten_embeddings
from vllm.multimodal.inputs import NestedTensors
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.worker.gpu.sample.output import MAX_COMPACT_SUPPORT


def apply_top_k_top_p(logits: Tensor, k: Tensor | None, p: Tensor | None) -> Tensor:
    """vLLM would sort, scan and scatter whole rows."""
    if k is None and p is None:
        return logits
    # This is torch_npu.npu_top_k_top_p. The kernel check imports this file without torch_npu.
    return torch.ops.npu.npu_top_k_top_p(logits, p, k)


def merge_embeddings(
    inputs_embeds: Tensor, multimodal_embeddings: NestedTensors, is_multimodal: Tensor
) -> Tensor:
    """vLLM assigns a tower's embeddings by a mask, for which torch_npu waits on the device.

    That is in op-plugin's AdvancedIndex.cpp. The host would stand still while the tower runs.
    """
    if len(multimodal_embeddings):
        rows = async_tensor_h2d(is_multimodal.nonzero()[:, 0], inputs_embeds.device)
        inputs_embeds[rows] = _flatten_embeddings(multimodal_embeddings).to(inputs_embeds.dtype)
    return inputs_embeds


def count_nans(logits: Tensor) -> Tensor:
    return logits.isnan().sum(dim=-1, dtype=torch.int32)


def fill_logprob_token_ids(
    out_token_ids_ptr: Tensor,
    out_token_ids_stride: int,
    out_valid_mask_ptr: Tensor,
    out_valid_mask_stride: int,
    sampled_token_ids_ptr: Tensor,
    topk_indices_ptr: Tensor,
    topk_indices_stride: int,
    expanded_idx_mapping_ptr: Tensor,
    num_per_req_token_ids_ptr: Tensor,
    per_req_token_ids_ptr: Tensor,
    per_req_token_ids_stride: int,
    NUM_TOPK: int,
    PADDED_COLS: int,
) -> None:
    """Each row's sampled token, then the ids that its request chose, or else its top ones."""
    token_ids = out_token_ids_ptr
    valid_mask = out_valid_mask_ptr
    width = token_ids.shape[1] - 1
    # vLLM's grid reads one state for each row. Adaptive verification hands over more.
    req_states = expanded_idx_mapping_ptr[: len(token_ids)]
    num_requested = num_per_req_token_ids_ptr[req_states].unsqueeze(1)
    ids = F.pad(per_req_token_ids_ptr[req_states], (0, width - per_req_token_ids_ptr.shape[1]))
    if NUM_TOPK:
        topk_ids = F.pad(topk_indices_ptr, (0, width - NUM_TOPK))
        ids = torch.where(num_requested > 0, ids, topk_ids)
    columns = torch.arange(width, device=valid_mask.device)
    is_filled = columns < num_requested.masked_fill(num_requested == 0, NUM_TOPK)
    token_ids[:, 0] = sampled_token_ids_ptr
    token_ids[:, 1:] = ids * is_filled
    valid_mask[:, 0].fill_(True)
    valid_mask[:, 1:] = is_filled


def compact_sampling_mask(
    logits: Tensor,
    cu_num_logits: Tensor,
    num_sampled_tokens: Tensor,
    max_num_kept: int,
    rows_per_request: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """The tokens left to each sampled row: the first ids, one bit for each, and their count."""
    device = logits.device
    vocab_size = logits.shape[1]
    slots = torch.arange(rows_per_request, device=device)
    is_sampled = (slots < num_sampled_tokens.unsqueeze(1)).flatten()
    rows = (cu_num_logits[: len(num_sampled_tokens), None] + slots).flatten() * is_sampled
    kept = logits.isfinite()[rows] & is_sampled.unsqueeze(1)

    # The vendor's top-k is native only for floats. They hold ids exactly, up to 2**24.
    countdown = torch.arange(vocab_size, 0, -1, dtype=torch.float32, device=device)
    width = min(max_num_kept, vocab_size, MAX_COMPACT_SUPPORT)
    token_ids = (kept * countdown).topk(width).indices.to(torch.int32)

    # CANN pads bool on the AI cores, but uint8 on the AI CPU (ops-math's padv3.cpp).
    octets = F.pad(kept, (0, -vocab_size % 8)).to(torch.uint8)
    packed = torch.zeros_like(octets[:, ::8])
    for bit in range(8):
        packed.add_(octets[:, bit::8], alpha=1 << bit)
    return token_ids, packed, kept.sum(dim=1, dtype=torch.int32)
