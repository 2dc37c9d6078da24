import pytest
import torch
import torch.distributed as dist

from tests.support.ranks import on_two_ranks


def test_collectives_and_their_rules():
    def rank_main(rank, store):
        dist.init_process_group("hccl", init_method=store, rank=rank, world_size=2)
        x, graph = torch.zeros(2, device="npu"), torch.npu.NPUGraph()
        with torch.npu.graph(graph):
            dist.all_reduce(x)
        x.fill_(rank + 1)
        graph.replay()
        with pytest.raises(RuntimeError, match="NPU tensors"):
            dist.all_reduce(torch.ones(2))
        with pytest.raises(RuntimeError, match="cannot reduce"):
            dist.all_reduce(torch.ones(2, dtype=torch.bool, device="npu"))
        with pytest.raises(RuntimeError, match="would hang"):
            dist.all_reduce(torch.ones(2 + rank, device="npu"))

        graphs = []
        with pytest.raises(RuntimeError, match="207008"):
            while True:
                graphs.append(torch.npu.NPUGraph())
                with torch.npu.graph(graphs[-1]):
                    dist.all_reduce(x)
        return x.tolist(), len(graphs)

    assert on_two_ranks(rank_main) == [([3, 3], 1984 // 3)] * 2
