import bisect
import itertools

import pytest

from vllm_ascend.device.chips import CHIPS
from vllm_ascend.graph.sizes import graph_sizes, prompt_step_sizes
from vllm_ascend.graph.streams import driver_has_limit, stream_budget


def padded(batch, sizes):
    return sizes[bisect.bisect_left(sizes, batch)]


@pytest.mark.parametrize("largest", [1, 5, 8, 9, 17, 100, 227, 256, 1024, 2304])
def test_small_batches_are_not_padded_and_none_by_over_an_eighth(largest):
    sizes = graph_sizes(largest)
    assert sizes[-1] == largest and sizes == sorted(set(sizes))
    for batch in range(1, largest + 1):
        assert padded(batch, sizes) - batch <= (batch / 8 if batch > 8 else 0)


def test_large_sizes_are_thinned_first():
    full = graph_sizes(256)
    lists = [graph_sizes(256, at_most=count) for count in range(len(full), 0, -1)]
    assert lists[0] == full and lists[-1] == [256] == graph_sizes(256, at_most=0)
    dropped = [set(more) - set(fewer) for more, fewer in itertools.pairwise(lists)]
    assert dropped[:3] == [{240}, {208}, {176}]
    assert graph_sizes(256, at_most=13) == [*range(1, 9), 16, 32, 64, 128, 256]
    assert graph_sizes(256, at_most=5) == [1, 4, 16, 64, 256]


@pytest.mark.parametrize("limit", [1, 20, 100, 512, 700, 8192])
@pytest.mark.parametrize("decode_rows", [1, 72, 256, 1024, 2304])
def test_a_prompt_that_joins_is_padded_little_however_few_sizes_fit(decode_rows, limit):
    wanted = prompt_step_sizes(decode_rows, limit)
    sizes = sorted(set(wanted))
    assert len(sizes) == len(wanted) <= 33
    assert min(decode_rows + 512, limit, 2048) <= sizes[-1] <= limit
    for rows in range(1, sizes[-1] + 1):
        assert padded(rows, sizes) - rows < max(32, rows / 8)
    for count in range(1, len(wanted)):
        kept = [0, *sorted(wanted[:count])]
        assert max(large - small for small, large in itertools.pairwise(kept)) <= 128


def budget(driver, communicators, ranks=2, aiv=False):
    return stream_budget(CHIPS["a2"], driver, communicators, ranks, expert_parallel=False, aiv=aiv)


@pytest.mark.parametrize(
    ("groups", "aiv", "sizes"), [(0, False, 48), (1, False, 15), (1, True, 24)]
)
def test_piecewise_sizes_that_fit_for_36_layers(groups, aiv, sizes):
    assert budget("25.2.0", groups, aiv=aiv).max_graphs // 37 == sizes


def test_an_unknown_driver_is_taken_for_an_old_one_whose_large_groups_take_more():
    assert budget(None, 1, ranks=8) == budget("25.2.0", 1, ranks=8)
    assert [budget(None, 1, ranks).safe_graphs for ranks in (2, 8, 64)] == [586, 195, 103]
    assert budget("25.5.1", 1, ranks=8).safe_graphs == 9986


def test_which_drivers_have_the_limit():
    assert all(map(driver_has_limit, ["24.1.rc3", "25.2.0", "25.5.0", "25.5.0.b070"]))
    assert not any(map(driver_has_limit, [None, "25.5.1", "25.5.1.b010", "26.0.rc1"]))
