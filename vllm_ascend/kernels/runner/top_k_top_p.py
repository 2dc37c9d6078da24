"""Top-k and top-p on the vendor's operator. vLLM would sort, scan and scatter whole rows."""

import torch


def apply_top_k_top_p(
    logits: torch.Tensor, k: torch.Tensor | None, p: torch.Tensor | None
) -> torch.Tensor:
    if k is None and p is None:
        return logits
    # torch_npu.npu_top_k_top_p, by a name that the kernel check can import without torch_npu.
    return torch.ops.npu.npu_top_k_top_p(logits, p, k)
