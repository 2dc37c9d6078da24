"""Which batch sizes get a graph."""

MAX_PADDING = 0.05


def fewest_sizes(largest: int, at_most: int | None = None) -> list[int]:
    """The fewest sizes that pad the batches 1..largest by 5% in total, or the best `at_most`.

    Of the lists that do, this is the one that pads small batches least.
    """
    allowed = int(MAX_PADDING * largest * (largest + 1) / 2)
    count = next((n for n in range(1, largest + 1) if _least_padding(largest, n) <= allowed), 0)
    if at_most is not None and at_most < count:
        count = max(at_most, 1)
        allowed = _least_padding(largest, count)
    sizes = [0]
    for later in reversed(range(count)):
        rest = largest - sizes[-1]
        gap = rest
        if later:
            gaps = range(1, rest)
            gap = next(g for g in gaps if _padding(g) + _least_padding(rest - g, later) <= allowed)
        allowed -= _padding(gap)
        sizes.append(sizes[-1] + gap)
    return sizes[1:]


def _padding(gap: int) -> int:
    """A size that lies `gap` above the one before pads its batches by 0, 1, ..., gap - 1."""
    return gap * (gap - 1) // 2


def _least_padding(span: int, count: int) -> int:
    gap, longer = divmod(span, count)
    return longer * _padding(gap + 1) + (count - longer) * _padding(gap)
