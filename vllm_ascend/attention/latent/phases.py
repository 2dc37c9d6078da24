"""Device functions that fit the indexer to keys which each stand for four tokens.

The indexer lets each row see one key more than the last, as every fourth token here does. So it is
given a request's tokens as four requests, its phases.
"""

import triton
import triton.language as tl

PHASES = tl.constexpr(4)
TILE = tl.constexpr(256)


@triton.jit
def _phase_start(query_len, phase):
    return phase * (query_len // PHASES) + tl.minimum(phase, query_len % PHASES)


@triton.jit
def phase_lengths(context_len, query_len, phase):
    """Where a phase ends among its request's rows, and how many keys its last row sees."""
    phase_end = _phase_start(query_len, phase + 1)
    phase_len = phase_end - _phase_start(query_len, phase)
    kv_len = (context_len + phase + 1) // PHASES + phase_len - 1
    return phase_end, tl.where(phase_len > 0, kv_len, 0)


@triton.jit
def row_by_phase(query_start_loc_ptr, request, token):
    """A token's row in the indexer's batch."""
    query_start = tl.load(query_start_loc_ptr + request)
    query_len = tl.load(query_start_loc_ptr + request + 1) - query_start
    index = token - query_start
    return (query_start + _phase_start(query_len, index % PHASES) + index // PHASES).to(tl.int64)


@triton.jit
def fill(target_ptr, first, end, value):
    for start in range(first, end, TILE):
        lanes = start + tl.arange(0, TILE)
        tl.store(target_ptr + lanes, tl.zeros((TILE,), tl.int32) + value, mask=lanes < end)
