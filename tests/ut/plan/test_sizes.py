import bisect
import itertools

import pytest

from vllm_ascend.device.chips import CHIPS
from vllm_ascend.plan.sizes import fewest_sizes
from vllm_ascend.plan.streams import driver_has_limit, stream_budget


def padding(sizes):
    batches = range(1, sizes[-1] + 1)
    return sum(sizes[bisect.bisect_left(sizes, n)] - n for n in batches) / sum(batches)


@pytest.mark.parametrize("largest", range(1, 15))
def test_no_shorter_list_is_within_five_percent(largest):
    candidates = (
        [*smaller, largest]
        for count in range(largest)
        for smaller in itertools.combinations(range(1, largest), count)
    )
    assert fewest_sizes(largest) == next(sizes for sizes in candidates if padding(sizes) <= 0.05)


@pytest.mark.parametrize("largest", [100, 227, 256, 1024, 2304])
def test_large_batches(largest):
    sizes = fewest_sizes(largest)
    assert sizes[-1] == largest and padding(sizes) <= 0.05
    fewer = fewest_sizes(largest, at_most=len(sizes) - 1)
    assert fewer[-1] == largest and len(fewer) == len(sizes) - 1 and padding(fewer) > 0.05


@pytest.mark.parametrize(
    ("groups", "aiv", "sizes"), [(0, False, 48), (1, False, 15), (1, True, 24)]
)
def test_piecewise_sizes_that_fit_for_36_layers(groups, aiv, sizes):
    assert stream_budget(CHIPS["a2"], groups, False, aiv).max_graphs // 37 == sizes


def test_which_drivers_have_the_limit():
    assert all(map(driver_has_limit, ["24.1.rc3", "25.2.0", "25.5.0", "25.5.0.b070"]))
    assert not any(map(driver_has_limit, [None, "25.5.1", "25.5.1.b010", "26.0.rc1"]))
