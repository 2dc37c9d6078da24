"""test_property.py's dispatcher and two ranks, around a layer of latent or sparse attention."""

import itertools
import random
from collections import Counter

import pytest
import torch
from vllm.model_executor.layers.attention import MLAAttention

from tests.support import latent
from tests.support.ranks import on_two_ranks
from tests.ut.deployment.plan import test_property as dense
from vllm_ascend.attention.dense.fused import Requests
from vllm_ascend.attention.latent import limits
from vllm_ascend.attention.latent.sparse import Batch, best_keys
from vllm_ascend.cli.check.probes.base import difference, noise, npu
from vllm_ascend.cli.check.probes.latent import LatentLayer

CONFIGURATIONS, MOST_COMPUTED = 60, 64


class LatentRig(dense.Rig):
    use_sparse = False

    def add_layer(self, name):
        sizes = 128, limits.ROPE_SIZE, 128, None, limits.LATENT_SIZE
        inner = MLAAttention(
            1, 1.0, *sizes, torch.nn.Module(), prefix=name, use_sparse=self.use_sparse
        )
        self.layer = LatentLayer(heads=1, width=2, kind=type(inner.impl))

    def random_query(self, rows):
        return (query := self.layer.queries(rows)), self.layer.parts(npu(query))

    def query_ends(self, metadata, graph):
        return metadata.arguments(graph.num_tokens)["actual_seq_lengths"]

    def check_attention(self, metadata, graph, rows, kv_lens):
        if graph.cg_mode == dense.FULL:
            ends, lengths, table = metadata.arguments(graph.num_tokens).values()
            assert ends[: len(rows)] == list(itertools.accumulate(rows))
            assert lengths[: len(rows)] == kv_lens and len(table) == len(ends)
            assert max(b - a for a, b in itertools.pairwise([0, *ends])) <= limits.MAX_ROWS
            if graph.num_tokens <= MOST_COMPUTED:
                query, parts = self.random_query(graph.num_tokens)
                padded = Requests(ends, lengths, table)
                self.compare(
                    self.layer.impl._absorbed(self.layer, *parts, metadata, padded),
                    query,
                    rows,
                    kv_lens,
                )
            return ends
        if graph.num_tokens <= MOST_COMPUTED:
            query, parts = self.random_query(graph.num_tokens)
            self.compare(self.layer.impl.attend(self.layer, *parts, metadata), query, rows, kv_lens)

    def compare(self, result, query, rows, kv_lens, chosen=None):
        self.layer.block_table = self.tables.input_block_tables[0].cpu()
        expected = self.layer.reference(query, list(zip(rows, kv_lens, strict=True)), chosen)
        assert difference(result[: sum(rows)], expected) is None and result.isfinite().all()


class SparseRig(LatentRig):
    use_sparse = True

    def query_ends(self, metadata, graph):
        """A graph reads these buffers where its dummy batch had them."""
        common = metadata.common
        buffers = common.query_start_loc, common.seq_lens, common.block_table_tensor
        return [(buffer.data_ptr(), buffer.shape) for buffer in buffers]

    def check_attention(self, metadata, graph, rows, kv_lens):
        if graph.num_tokens <= MOST_COMPUTED:
            starts, lengths = metadata.common.query_start_loc, metadata.common.seq_lens
            spare = len(lengths) - len(rows)
            starts.copy_(torch.tensor([0, *rows, *[0] * spare]).cumsum(0))
            lengths[: len(rows)].copy_(torch.tensor(kv_lens))  # The others are stale.
            query, parts = self.random_query(graph.num_tokens)
            scoring = npu(noise(len(query), 2, 128)), npu(noise(len(query), 2))
            chosen = best_keys(*scoring, self.layer.planes[2], Batch.of(metadata), 8)
            result = self.layer.impl.attend(self.layer, *parts, metadata, chosen)
            self.compare(result, query, rows, kv_lens, chosen.cpu())
        return self.query_ends(metadata, graph)


@pytest.mark.nightly
@pytest.mark.parametrize(("case", "rig_class"), [("v3", LatentRig), ("v3.2", SparseRig)])
def test_a_thousand_combinations(configure, checkpoints, case, rig_class):
    speculation = dict(method="mtp", num_speculative_tokens=3)
    target = latent.write(checkpoints, case)
    base = configure(target, max_model_len=dense.MAX_LEN, speculative_config=speculation)
    speculations = [None, *[base.speculative_config] * 3]

    def rank_main(rank, store):
        dense.join_the_other_rank(rank, store)
        seen = Counter()
        for seed in range(CONFIGURATIONS):
            dp_size = 1 + seed % 2
            chance = random.Random(f"{seed} {rank if dp_size == 1 else ''}")
            try:
                config, _ = dense.random_config(
                    chance, base.model_config, speculations, dp_size > 1
                )
            except ValueError as error:
                assert "takes 16 rows of a request" in str(error) and not rig_class.use_sparse
                continue
            rig, loads = rig_class(config, None, npu([0])), random.Random(f"loads {seed} {rank}")
            rig.check_plan()
            for _ in range(dense.STEPS):
                seen[dp_size, *rig.check_step(loads, dp_size, rank)] += dp_size == 1 or rank == 0
        return seen

    seen = sum(on_two_ranks(rank_main), Counter())
    print(seen.total(), seen)
    assert seen.total() >= 1000
    assert min(seen[size, mode, True] for size in (1, 2) for mode in ("FULL", "PIECEWISE")) > 10
