"""Lookup's work at 128,000 tokens, beside the keys and values that attention reads.

Usage: python -m tools.kernel_check.lookup_work
"""

import functools
from unittest import mock

import torch

from tools.kernel_check import toolchain

CONTEXT = 128_000
VOCAB = 151_936
DRAFTS, POSITIONS = 7, 15
# Qwen3-8B's cache on one card: 36 layers of 8 heads of 128, for keys and for values, in bf16.
CACHE_BYTES = CONTEXT * 36 * 8 * 128 * 2 * torch.bfloat16.itemsize


def _look_up(history: torch.Tensor, is_probabilistic: bool) -> torch.Tensor:
    from vllm_ascend.kernels.runner.lookup import Proposals, look_up

    counts = torch.zeros(2, 4, dtype=torch.int32)
    proposals = Proposals(torch.zeros(1, POSITIONS, dtype=torch.int64), *counts)
    logits = torch.zeros(1, POSITIONS, VOCAB, dtype=torch.bfloat16)
    look_up(
        proposals,
        drafts=torch.zeros(1, DRAFTS, dtype=torch.int64),
        num_steps=POSITIONS,
        all_token_ids=history[None],
        total_len=torch.tensor([CONTEXT], dtype=torch.int32),
        max_len=CONTEXT,
        idx_mapping=torch.zeros(1, dtype=torch.int64),
        num_sampled=torch.ones(1, dtype=torch.int32),
        vocab_size=VOCAB,
        temperature=torch.ones(1),
        draft_logits=logits if is_probabilistic else None,
    )
    return proposals.tokens[0]


def main() -> None:
    toolchain.activate()
    from tools.kernel_check import work
    from vllm_ascend.kernels.layers import tiling

    # The search reads a tile once for each token of its best match, and once more.
    copying = torch.arange(CONTEXT, dtype=torch.int32)
    copying[-100:] = copying[:100]
    repeating = torch.full((CONTEXT,), 7, dtype=torch.int32)
    cases = {
        "One match": (copying, False, list(range(100, 100 + POSITIONS))),
        "Matches everywhere": (repeating, False, [7] * POSITIONS),
        "The same, probabilistic drafts": (repeating, True, [7] * POSITIONS),
    }
    print(f"Attention reads {CACHE_BYTES / 1e6:,.0f} MB.")
    for name, (history, is_probabilistic, expected) in cases.items():
        with mock.patch.object(tiling, "vector_cores", lambda: work.VECTOR_CORES):
            done, tokens = work.measure(functools.partial(_look_up, history, is_probabilistic))
        assert tokens.tolist() == expected
        moved = done.total("bytes")
        print(
            f"{name}: {moved / 1e6:.2f} MB ({moved / CACHE_BYTES:.4%} of attention's), "
            f"{done.busiest('bytes') / 1e6:.3f} MB on the busiest cores, "
            f"{done.time_as_run():.1f} us by the cost model, on {done.cores_used()} cores",
            flush=True,
        )


if __name__ == "__main__":
    main()
