"""The kernels that look tokens up in a request's context."""

from types import SimpleNamespace
from typing import cast

import torch
from torch import int32
from vllm.v1.worker.gpu.input_batch import InputBatch

from vllm_ascend.cli.check.probes.base import Pairs, npu, probe
from vllm_ascend.kernels.runner.lookup import LONG_MATCH, SHORT_MATCH, Proposals, look_up
from vllm_ascend.kernels.runner.lookup_inputs import hide_unproposed

LENGTH = 151_000  # Each token is its own position, and more tiles than some chips have cores.
VOCAB = 151_936
POSITIONS = 4


@probe("Kernel: lookup in the context")
def lookup() -> Pairs:
    history = torch.arange(LENGTH, dtype=int32).repeat(3, 1)
    history[0, -LONG_MATCH:] = torch.arange(4098 - LONG_MATCH, 4098)  # It spans two tiles.
    history[1:, -SHORT_MATCH:] = torch.arange(140_000 - SHORT_MATCH, 140_000)
    # The model misses the long match. It starts as the short one does, and then as it does not.
    drafts = [[1, 2], [140_000, 2], [1, 2]]
    expected = [list(range(4098, 4102)), list(range(140_000, 140_004)), [1, 2, 0, 0]]
    proposals = Proposals(
        tokens=npu([[7] * POSITIONS] * 3), starts=npu([7] * 3, int32), ends=npu([7] * 3, int32)
    )
    logits = torch.ones(3, POSITIONS, VOCAB, dtype=torch.bfloat16)
    draft_logits, slots = npu(logits), npu([0, 1, 2])
    look_up(
        proposals,
        drafts=npu(drafts),
        num_steps=POSITIONS,
        all_token_ids=npu(history),
        total_len=npu([LENGTH] * 3, int32),
        max_len=LENGTH,
        idx_mapping=slots,
        num_sampled=npu([1] * 3, int32),
        vocab_size=VOCAB,
        temperature=npu([0.0, 1.0, 1.0]),
        draft_logits=draft_logits,
    )
    yield proposals.tokens, expected
    logits[1, 1:] = -torch.inf
    logits[1, range(1, POSITIONS), expected[1][1:]] = 0
    yield draft_logits, logits

    rows = 3 * (POSITIONS + 1)
    batch = SimpleNamespace(
        num_reqs=3,
        input_ids=npu(range(rows), int32),
        logits_indices=npu(range(rows)),
        cu_num_logits=npu(range(0, rows + 1, POSITIONS + 1), int32),
        idx_mapping=slots,
    )
    input_ids, counts, _ = hide_unproposed(cast(InputBatch, batch), proposals.tokens, proposals)
    yield input_ids, [*range(rows - 2), -1, -1]
    yield counts, [[4, 0], [4, 1], [2, 2]]
