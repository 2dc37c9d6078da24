"""Which batch sizes get a graph."""

SMALL = 8  # Batches of up to this many requests keep their own graphs the longest.


def graph_sizes(largest: int, at_most: int | None = None) -> list[int]:
    """Eight even steps to each doubling, so that no batch is padded by more than an eighth.

    With `at_most`, the steps widen, from the largest sizes down. `largest` always stays.
    """
    sizes = [size for size in range(1, largest) if _digits(size) <= 4]
    if at_most is not None:
        most_needed_first = sorted(sizes, key=_dispensability)
        sizes = sorted(most_needed_first[: max(at_most - 1, 0)])
    return [*sizes, largest] if largest else []


def _digits(size: int) -> int:
    """Significant binary digits: 1 for a power of two, 2 for the sizes halfway between them."""
    return (size // (size & -size)).bit_length()


def _dispensability(size: int) -> tuple[int, ...]:
    digits = _digits(size)
    if digits == 1:  # These go last, every other one first, so that no gap is huge.
        return 0, size.bit_length() % 2 == 0, size
    tier = 1 if size <= SMALL else 2
    return tier, digits, size
