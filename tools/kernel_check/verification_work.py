"""The work to verify a batch's drafts and draw its next tokens, at Qwen3's vocabulary."""

from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch

from tools.kernel_check.work import Work, measure

VOCAB = 151_936
DRAFTS = 7
ROWS = DRAFTS + 1
# How many drafts each request accepts: one request at both extremes, then every count in turn.
BATCHES = {
    "1, none accepted": [0],
    "1, all accepted": [DRAFTS],
    **{str(size): [request % ROWS for request in range(size)] for size in (8, 32, 256)},
}


@dataclass(frozen=True)
class Sampling:
    kept: int = VOCAB
    """The tokens that the filters leave in a row."""
    among: int = VOCAB
    """They lie at random among this many first ids. A tokenizer gives frequent tokens low ids."""
    is_greedy: bool = False
    are_drafts_sampled: bool = False


SAMPLING = {
    "greedy": Sampling(is_greedy=True),
    "top-k 20": Sampling(kept=20),
    "top-k 20, low ids": Sampling(kept=20, among=4096),
    "top-p leaves 200": Sampling(kept=200),
    "top-p leaves 200, low ids": Sampling(kept=200, among=4096),
    "top-p leaves 5,000": Sampling(kept=5000),
    "temperature alone": Sampling(),
    "top-k 20, sampled drafts": Sampling(kept=20, are_drafts_sampled=True),
}


def _padded(values: torch.Tensor) -> torch.Tensor:
    """vLLM's kernels, which the official plugin runs as they are, read one element too far."""
    return torch.cat([values, values[:1]])[:-1]


def _batch(sampling: Sampling, accepted: list[int], seed: int) -> dict[str, Any]:
    """The arguments of `rejection_sample`.

    A row's n-th likeliest token has a probability that falls as n to the power of -1.5. A draft
    that must be accepted is then made certain, and one that must not is made nearly impossible.
    """
    num_reqs = len(accepted)
    rows = torch.arange(num_reqs * ROWS)
    steps = rows % ROWS
    generator = torch.Generator().manual_seed(seed)
    by_rank = 20 - 1.5 * torch.arange(1, sampling.kept + 1).log()
    # Logits stay in the model's dtype unless a sampling parameter has changed them.
    dtype = torch.bfloat16 if sampling.is_greedy else torch.float32
    logits = torch.full((len(rows), VOCAB), -torch.inf, dtype=dtype)
    drafts = torch.empty_like(rows)
    tokens = torch.randperm(sampling.among, generator=generator)
    for row in rows.tolist():
        ranked = tokens.roll(row * 997)[: sampling.kept]
        logits[row, ranked] = by_rank.to(dtype)
        drafts[row] = ranked[0]
        request, step = divmod(row, ROWS)
        if step < DRAFTS:
            logits[row, ranked[0]] = -10.0 if step == accepted[request] else 40.0

    cache = None
    if sampling.are_drafts_sampled:
        draft_logits = torch.zeros(logits.shape, dtype=torch.bfloat16)
        draft_logits[rows, drafts] = 40.0
        values = draft_logits.view(num_reqs, ROWS, VOCAB)[:, :DRAFTS]
        cache = SimpleNamespace(values=values, row_mapping=None)
    requests = torch.arange(num_reqs)
    return {
        "target_logits": logits,
        "draft_logits_cache": cache,
        "draft_sampled": _padded(drafts.roll(1).int()),
        "cu_num_logits": torch.arange(num_reqs + 1).int() * ROWS,
        "pos": rows,
        "idx_mapping": requests,
        "expanded_idx_mapping": rows // ROWS,
        "expanded_local_pos": _padded(steps.int()),
        "temperature": torch.full((num_reqs,), 0.0 if sampling.is_greedy else 0.6),
        "seed": requests + 7 + 1000 * seed,
        "num_speculative_steps": DRAFTS,
    }


def measure_batch(
    rejection_sample: Callable,
    sampling: Sampling,
    accepted: list[int],
    seed: int = 0,
    *,
    at_best: bool = False,
) -> Work:
    """Runs the compiled kernels, and insists on the right drafts and a possible last token."""
    batch = _batch(sampling, accepted, seed)
    work, (sampled, num_sampled) = measure(lambda: rejection_sample(**batch), at_best)
    drafts = batch["draft_sampled"].view(-1, ROWS)[:, 1:]
    for request, count in enumerate(accepted):
        *kept, last = sampled[request, : num_sampled[request]].tolist()
        row = batch["target_logits"][request * ROWS + count]
        is_possible = row[last] == row.max() if sampling.is_greedy else row[last] > -10
        if kept != drafts[request, :count].tolist() or not is_possible:
            raise RuntimeError(f"{sampling}: request {request} got {kept} and {last}")
    return work
