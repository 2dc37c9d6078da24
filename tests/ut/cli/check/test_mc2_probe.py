"""The probe of MC2 passes on the software NPU, and fails on a card that differs."""

import pytest

from tests.support.ranks import on_two_ranks

pytestmark = pytest.mark.software_npu


@pytest.mark.parametrize("swaps_experts", [False, True])
def test_rows_that_reach_the_wrong_expert_show(swaps_experts):
    def rank_main(rank, store):
        from vllm_ascend.cli.check.probes import base, collectives, mc2
        from vllm_ascend.sim.ops import mc2 as operators

        if swaps_experts:
            active_ids = operators._active_ids
            operators._active_ids = lambda *args: active_ids(*args) ^ 1
        pairs = collectives.as_a_rank(mc2.exchange, rank, 2, store.removeprefix("file://"))
        return [base.difference(*pair) is None for pair in pairs]

    for rank, is_right in enumerate(on_two_ranks(rank_main)):
        # Each of four formats runs eagerly and in three replays. An idle rank's zeros stay right.
        is_idle = [False, rank == 0, rank == 1, False] * 4
        assert is_right == (is_idle if swaps_experts else [True] * 16)
