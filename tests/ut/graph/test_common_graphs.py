import os

import torch
from vllm.config import replace, set_current_vllm_config
from vllm.distributed import init_distributed_environment

from tests.support.ranks import on_two_ranks
from vllm_ascend.deployment.plan.config import plan_of
from vllm_ascend.device.runtime import current_chip
from vllm_ascend.worker.common_graphs import adopt_the_fewest_graphs


def test_machines_with_different_drivers_capture_the_older_ones_graphs(configure, deep_target):
    def rank_main(rank, store):
        os.environ["VLLM_ASCEND_DRIVER_VERSION"] = ["25.5.1", "25.2.0"][rank]
        configs = [
            configure(deep_target, tensor_parallel_size=2, compilation_config=sizes)
            for sizes in ({}, {"max_cudagraph_capture_size": 128})
        ]
        torch.npu.set_device(rank)
        with set_current_vllm_config(configs[0]):
            init_distributed_environment(2, rank, store, rank, "hccl")
        before = [plan_of(config, current_chip()).target_graphs for config in configs]
        for config in configs:
            adopt_the_fewest_graphs(config)
        after = [plan_of(replace(config), current_chip()).target_graphs for config in configs]
        return before, after, [vars(config.compilation_config) for config in configs]

    (current, current_after, adopted), (old, old_after, kept) = on_two_ranks(rank_main)
    assert all(len(more) > len(fewer) for more, fewer in zip(current, old, strict=True))
    assert current_after == old_after == old
    # Whatever vLLM derives from the sizes must have been adopted too, under any name.
    for ours, theirs in zip(adopted, kept, strict=True):
        assert [name for name in ours if ours[name] != theirs[name]] == []
