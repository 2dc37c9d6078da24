"""Ranks end loading further apart than HCCL waits for a first collective."""

import pytest

from tests.e2e.test_quantisation import errors_beside_modelslim, is_close
from tests.support.engine import EXACT, Engine, greedy
from tests.support.quantised import SMOOTHED
from tests.support.reference import assert_greedy
from tests.support.slow_worker import CONNECT_TIMEOUT

pytestmark = pytest.mark.software_npu  # CANN takes no timeout under 120 s.
SLOW = dict(
    worker_cls="tests.support.slow_worker.SlowWorker",
    env={"HCCL_CONNECT_TIMEOUT": str(CONNECT_TIMEOUT)},
    enforce_eager=True,
    max_num_seqs=2,
)


@pytest.mark.nightly
def test_static_int8_layers_sum_their_offsets_as_they_load():
    with Engine(str(SMOOTHED), dtype="float16", tensor_parallel_size=2, **SLOW) as engine:
        assert is_close(errors_beside_modelslim(engine, SMOOTHED), "float16")


def connected_groups(worker):
    from vllm.distributed import get_dp_group, get_ep_group, get_tp_group

    groups = dict(tp=get_tp_group(), dp=get_dp_group(), ep=get_ep_group())
    return {name for name, group in groups.items() if group.device_group._connected}


@pytest.mark.nightly
@pytest.mark.parametrize(("tensor_parallel_size", "used"), [(1, {"dp"}), (2, {"tp", "ep"})])
def test_experts_connect_only_the_group_that_they_use(
    checkpoints, prompts, tensor_parallel_size, used
):
    """Each communicator takes 400 MB and dozens of streams."""
    target = checkpoints.target("qwen3_moe")
    with Engine(
        target,
        tensor_parallel_size=tensor_parallel_size,
        data_parallel_size=2,
        enable_expert_parallel=True,
        **SLOW,
    ) as engine:
        answers = engine.tokens(prompts[:2], greedy(4))
        assert all(groups == used for groups in engine.on_workers(connected_groups))
    assert_greedy(checkpoints.models[target], prompts[:2], answers, EXACT)
