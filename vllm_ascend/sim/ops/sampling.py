"""Top-k and top-p, as CANN's ops-nn has them in index/apply_top_k_top_p_with_sorted.

op-plugin's page still limits k to 1,024. That was the limit of a kernel that aclnn no longer runs.
"""

import numpy as np
import torch
from torch import Tensor

from vllm_ascend.sim.launch import scratch
from vllm_ascend.sim.ops.registry import FLOATS, launch, require, vendor_op


def _survivors(row: np.ndarray, p: np.float32 | None, k: int) -> np.ndarray:
    """The tokens that apply_top_k_top_p_opt.h keeps. NaN sorts last, as the largest value."""
    floor = np.partition(row, -k)[-k] if 0 < k < len(row) else -np.inf
    tokens = np.flatnonzero(~(row < floor))
    if p is None or np.isinf(row.max()):
        return tokens
    tokens = tokens[row[tokens].argsort(kind="stable")]
    weights = np.exp(row[tokens] - row[tokens[-1]])
    inside = (weights / weights.sum()).cumsum() > 1 - p
    inside[-1] = True
    return tokens[inside]


def _filter(logits: Tensor, p: Tensor | None, k: Tensor | None, _workspace: Tensor) -> Tensor:
    rows = logits.float().numpy()
    result = np.full(rows.shape, -np.inf, np.float32)
    top_ps = [None] * len(rows) if p is None else p.float().numpy()
    top_ks = [0] * len(rows) if k is None else k.tolist()
    for row, filtered, top_p, top_k in zip(rows, result, top_ps, top_ks, strict=True):
        tokens = _survivors(row, top_p, top_k)
        filtered[tokens] = row[tokens]
    return torch.from_numpy(result).to(logits.dtype)


def _workspace_bytes(logits: Tensor) -> int:
    """aclnn's sorted values and int32 indices, and a dense copy of strided logits.

    The filter's own tiling asks for none, since it sums probabilities in the output. No source
    gives the scratch memory of the sort itself on these chips, so a card may need more.
    """
    size = logits.nbytes + 4 * logits.numel()
    if not logits.is_contiguous():
        size += logits.nbytes
    return size


@vendor_op("npu_top_k_top_p(Tensor logits, Tensor? p=None, Tensor? k=None) -> Tensor")
def top_k_top_p(logits: Tensor, p: Tensor | None = None, k: Tensor | None = None) -> Tensor:
    require(logits.dtype in FLOATS and logits.dim() == 2, "logits are float, with 2 dimensions")
    require(p is not None or k is not None, "p or k is given")
    require(p is None or p.dtype == logits.dtype, "p has the logits' dtype")
    require(k is None or k.dtype == torch.int32, "k is int32")
    require(
        all(limit.shape == logits.shape[:1] for limit in (p, k) if limit is not None),
        "p and k have one value for each row",
    )
    workspace = scratch(_workspace_bytes(logits))
    return launch(
        "top_k_top_p", _filter, logits, p, k, workspace, shapes=lambda x, *_: x.new_empty(x.shape)
    )
