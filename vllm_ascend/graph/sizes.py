"""Which batch sizes get a graph."""

import bisect
import math

SMALL = 8  # Batches of up to this many requests keep their own graphs the longest.
PROMPT_ROWS = 512  # A prompt of up to this length has a graph beside the running requests.
# A longer step keeps the card busy while the host launches it, and padding would only slow it.
MOST_PROMPT_STEP_ROWS = 2048
FINE_STEP = 32  # Rows. So few more cost little beside reading the weights.
COARSE_STEP = 128


def graph_sizes(largest: int, at_most: int | None = None) -> list[int]:
    """Eight even steps to each doubling, so that no batch is padded by more than an eighth.

    With `at_most`, the steps widen, from the largest sizes down. `largest` always stays.
    """
    sizes = [size for size in range(1, largest) if _digits(size) <= 4]
    if at_most is not None:
        most_needed_first = sorted(sizes, key=_dispensability)
        sizes = sorted(most_needed_first[: max(at_most - 1, 0)])
    return [*sizes, largest] if largest else []


def prompt_step_sizes(decode_rows: int, limit: int) -> list[int]:
    """The rows of graphs for a prompt that joins up to `decode_rows`, the most needed first.

    However few of the first are kept, they pad no step by COARSE_STEP rows or more. A step that is
    padded much further would take longer than an eager one.
    """
    steps = graph_sizes(MOST_PROMPT_STEP_ROWS // FINE_STEP)
    grid = [FINE_STEP // 2, *(FINE_STEP * step for step in steps)]
    num_too_small = bisect.bisect_left(grid, min(decode_rows + PROMPT_ROWS, limit))

    def dispensability(size: int) -> tuple[int, ...]:
        if size > PROMPT_ROWS:
            return 1, size
        return 0, -math.gcd(size, COARSE_STEP), size

    return [min(size, limit) for size in sorted(grid[: num_too_small + 1], key=dispensability)]


def _digits(size: int) -> int:
    """Significant binary digits: 1 for a power of two, 2 for the sizes halfway between them."""
    return (size // (size & -size)).bit_length()


def _dispensability(size: int) -> tuple[int, ...]:
    digits = _digits(size)
    if digits == 1:  # These go last, every other one first, so that no gap is huge.
        return 0, size.bit_length() % 2 == 0, size
    tier = 1 if size <= SMALL else 2
    return tier, digits, size
