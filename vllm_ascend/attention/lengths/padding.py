"""The one place where vLLM's padding becomes Ascend's."""


def fit_to_rows(
    query_ends: list[int], kv_lens: list[int], num_rows: int | None, table_rows: int, capacity: int
) -> tuple[list[int], list[int]]:
    """Returns cumulative query lengths that end at `num_rows`, and a KV length for each.

    vLLM pads a batch with empty requests and with rows that belong to no request. Fused
    attention wants every row in a request, so the spare rows are shared out among fillers,
    which read whatever their rows of the block table point to and are then ignored.

    `num_rows` is None where only the real rows are run. The block table has `table_rows` rows,
    of `capacity` tokens each.
    """
    real = query_ends.index(query_ends[-1]) + 1
    ends, kv_lens = query_ends[:real], kv_lens[:real]
    spare = 0 if num_rows is None else num_rows - ends[-1]
    fillers = min(table_rows - real, spare)
    if spare < 0 or (spare and fillers <= 0):
        raise ValueError(
            f"{real} requests of {ends[-1]} rows do not fit a graph of {num_rows} rows "
            f"and {table_rows} requests."
        )
    for remaining in range(fillers, 0, -1):
        rows = spare // remaining
        spare -= rows
        ends.append(ends[-1] + rows)
        kv_lens.append(rows)  # Each row sees at least its own key, so its output is finite.
    if max(kv_lens) > capacity:  # A dummy request may be longer than the model.
        kv_lens = [min(length, capacity) for length in kv_lens]
    return ends, kv_lens
