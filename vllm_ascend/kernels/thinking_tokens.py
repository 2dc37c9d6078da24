"""The token reader that vLLM's thinking budget inlines."""

# mypy: allow-untyped-defs

import triton
import triton.language as tl


@triton.jit
def load_token(history, history_stride, input_ids, first_row, state, length, position):
    """A committed token, or a draft of this step.

    vLLM's version branches between the two pointers, which triton-ascend cannot legalise. Both
    loads are clamped rather than masked, because the compiler drops a scalar load's mask.
    """
    committed = tl.load(history + state * history_stride + tl.minimum(position, length - 1))
    drafted = tl.load(input_ids + first_row + tl.maximum(position - length + 1, 0))
    return tl.where(position < length, committed, drafted)
