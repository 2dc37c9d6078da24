import pytest

from vllm_ascend.attention.lengths.padding import fit_to_rows


@pytest.mark.parametrize(
    ("upstream", "ascend"),
    [
        # Three live requests in a graph of four.
        (([4, 8, 12, 12], [9, 20, 7, 0], 16, 4), ([4, 8, 12, 16], [9, 20, 7, 4])),
        # Padded requests may keep the lengths of those that have left.
        (([4, 4, 4], [9, 50, 60], 12, 3), ([4, 8, 12], [9, 4, 4])),
        # Fewer spare rows than spare requests.
        (([3, 3, 3, 3], [9, 0, 0, 0], 5, 4), ([3, 4, 5], [9, 1, 1])),
        # A full batch, and the table's extra row.
        (([2, 3], [9, 8], 10, 3), ([2, 3, 10], [9, 8, 7])),
        # Outside a graph only the real rows run.
        (([2, 3, 3], [9, 8, 0], None, 3), ([2, 3], [9, 8])),
        # A dummy request longer than its row of the table.
        (([300], [300], 300, 1), ([300], [128])),
    ],
)
def test_fit(upstream, ascend):
    assert fit_to_rows(*upstream, capacity=128) == ascend


@pytest.mark.parametrize("rows", [7, 9])
def test_a_batch_that_cannot_fit_is_an_error(rows):
    with pytest.raises(ValueError, match=f"8 rows do not fit a graph of {rows} rows"):
        fit_to_rows([4, 8], [9, 9], rows, table_rows=2, capacity=128)
