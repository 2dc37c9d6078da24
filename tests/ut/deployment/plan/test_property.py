"""vLLM's own dispatcher and metadata code, on two real ranks, against our plan and bridge."""

import copy
import functools
import random
from collections import Counter
from dataclasses import replace

import numpy as np
import torch
import torch_npu
from vllm.config import (
    CompilationConfig,
    CUDAGraphMode,
    ParallelConfig,
    SchedulerConfig,
    VllmConfig,
    set_current_vllm_config,
)
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.model_executor.layers.attention import Attention
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheGroup
from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs, init_attn_backend
from vllm.v1.worker.gpu.block_table import BlockTables
from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager, ModelCudaGraphManager
from vllm.v1.worker.gpu.dp_utils import dispatch_cg_and_sync_dp
from vllm.v1.worker.gpu.input_batch import InputBatch, InputBuffers
from vllm.v1.worker.gpu.model_states.default import DefaultModelState
from vllm.v1.worker.gpu.spec_decode import init_speculator

from tests.support.ranks import on_two_ranks
from vllm_ascend import patches
from vllm_ascend.attention.lengths import from_host, read_lengths_from
from vllm_ascend.deployment.plan.config import plan_of
from vllm_ascend.deployment.plan.model import default_token_budget
from vllm_ascend.device.runtime import current_chip

CONFIGURATIONS, STEPS = 340, 20
MODES = ("NONE", "PIECEWISE", "FULL_DECODE_ONLY", "FULL_AND_PIECEWISE", "FULL")
MAX_LEN, BLOCKS = 128, 8
FULL = CUDAGraphMode.FULL


def random_config(chance, model, speculations, dp):
    speculation, k = copy.copy(chance.choice(speculations)), chance.randint(1, 16)
    seqs = chance.choice([1, 2, 3, 5, 8, 12, 16, 24] * 4 + [256])
    if speculation is None:
        k = 0
    else:
        speculation.num_speculative_tokens = k
        if not dp and seqs > 2 and chance.random() < 0.2:
            tiers = [(1, 1, k), (2, 2, chance.randint(1, k)), (3, seqs, 0)]
            speculation.num_speculative_tokens_per_batch_size = tiers
    full = seqs * (k + 1)
    tight = chance.randint(max(seqs, k + 2), full + 2)
    budget = chance.choice([default_token_budget(2048, seqs, k), tight])
    sizes = chance.choice(
        [
            {},
            {},
            {"max_cudagraph_capture_size": chance.randint(4, 128)},
            {"cudagraph_capture_sizes": [2, *chance.sample(range(3, 100), 3)]},
            {"decode_cudagraph_capture_request_sizes": [1, chance.randint(1, seqs)]},
            {"max_decode_cudagraph_capture_requests": chance.randint(1, seqs)},
        ]
    )
    config = VllmConfig(
        model_config=model,
        speculative_config=speculation,
        parallel_config=ParallelConfig(),
        scheduler_config=SchedulerConfig.default_factory(
            max_num_seqs=seqs, max_num_batched_tokens=budget, max_model_len=MAX_LEN
        ),
        compilation_config=CompilationConfig(cudagraph_mode=chance.choice(MODES), **sizes),
    )
    return config, not sizes


class Rig:
    """The runner's own parts for one configuration, around one attention layer and no model."""

    def __init__(self, config, queries, keys):
        self.queries, self.keys, device = queries, keys, keys.device
        self.dummy = functools.cache(lambda *size: InputBatch.make_dummy(*size, self.buffers))
        self.plan = plan_of(config, current_chip())
        self.mode, self.length = self.plan.deployment.mode, config.uniform_decode_query_len
        seqs = config.scheduler_config.max_num_seqs
        tokens = config.scheduler_config.max_num_batched_tokens
        with set_current_vllm_config(config):
            self.add_layer("layers.0.attn")
            group = KVCacheGroup.from_layers(get_kv_cache_layer_configs(config))
            self.cache = KVCacheConfig(BLOCKS, [], [group])
            self.groups, _, block_sizes = init_attn_backend(self.cache, config, device)
            self.tables = BlockTables([128], seqs, tokens, [1], device)
            self.tables.input_block_tables[0].random_(BLOCKS)
            self.buffers = InputBuffers(seqs, tokens, device)
            self.state = DefaultModelState(config, torch.nn.Module(), None, device)
            lengths = config.get_decode_cudagraph_query_lens(self.length)
            self.manager = ModelCudaGraphManager(config, device, self.mode, lengths)
            self.proposer = config.speculative_config and init_speculator(config, device, None)
            self.draft_managers = []
            if self.proposer:
                self.proposer.model = torch.nn.Module()
                self.proposer.draft_attn_layer_names = {"layers.0.attn"}
                self.proposer.set_attn(
                    self.state, self.cache, self.tables, self.buffers, self.groups, block_sizes
                )
                self.proposer.init_cudagraph_manager(self.mode)
                parts = vars(self.proposer).values()
                self.draft_managers = [m for m in parts if isinstance(m, CudaGraphManager)]
                read_lengths_from(from_host, self.proposer.attn_groups)
        read_lengths_from(from_host, self.groups)
        for manager in (self.manager, *self.draft_managers):
            manager._graphs_captured = True

    def add_layer(self, name):
        Attention(1, 64, 1.0, prefix=name)

    def query_ends(self, metadata, graph):
        return metadata.arguments(graph.num_tokens)["actual_seq_lengths"]

    def check_plan(self):
        for managers, planned in (
            ([self.manager], self.plan.target_graphs),
            (self.draft_managers, self.plan.draft_graphs),
        ):
            captured = [
                (graph.num_tokens, graph.uniform_token_count, mode == FULL)
                for manager in managers
                for mode, graphs in manager._capture_descs.items()
                for graph in graphs
            ]
            expected = [(g.rows, g.rows_per_request, g.pieces == 1) for g in planned]
            assert Counter(captured) == Counter(expected)

    def random_batch(self, chance):
        """Rows by request, and whether they are all decodes. An idle rank runs one dummy decode."""
        deployment = self.plan.deployment
        count = chance.choice(
            [1, deployment.admitted, *[chance.randint(1, deployment.admitted)] * 3]
        )
        if chance.random() < 0.6:
            return [self.plan.verify_len_at(count)] * count, True
        longest = min(deployment.token_budget // count, 2 * self.length + 4)
        return [chance.randint(1, longest) for _ in range(count)], False

    def metadata(self, batch, graph):
        requests = batch.num_reqs_after_padding
        tables = [self.tables.input_block_tables[0][:requests]]
        (metadata,) = self.state.prepare_attn(
            batch, graph.cg_mode, tables, self.tables.slot_mappings, self.groups, self.cache
        ).values()
        return metadata

    def check_step(self, chance, dp_size, rank):
        rows, decoding = self.random_batch(chance)
        count, real = len(rows), sum(rows)
        kv_lens = [n + chance.randint(0, MAX_LEN - n - self.length - 1) for n in rows]
        uniform = rows[0] if decoding else None
        graph, agreed = dispatch_cg_and_sync_dp(
            self.manager, count, real, uniform, dp_size, rank, max_query_len=uniform
        )
        if decoding and dp_size == 1:
            planned = self.plan.padded_rows()[count - 1]
            assert planned == (graph.num_tokens if graph.cg_mode else None)

        requests = graph.num_reqs or count
        dummy = self.dummy(requests, graph.num_tokens)
        dummy_ends = self.query_ends(self.metadata(dummy, graph), graph)
        batch = replace(
            dummy,
            num_reqs=count,
            num_tokens=real,
            num_scheduled_tokens=np.array(rows),
            query_start_loc_np=np.cumsum([0, *rows, *[0] * (requests - count)], dtype=np.int32),
            seq_lens_cpu_upper_bound=torch.tensor(kv_lens + [0] * (requests - count)),
        )
        ends = self.check_attention(self.metadata(batch, graph), graph, rows, kv_lens)
        if graph.cg_mode == FULL:
            assert ends == dummy_ends if graph.uniform_token_count else ends[-1] == dummy_ends[-1]
        if self.plan.deployment.draft_block:
            self.check_draft(batch, kv_lens, agreed, dp_size, rank)
        return graph.cg_mode.name, graph.num_tokens > real

    def check_draft(self, batch, kv_lens, agreed, dp_size, rank):
        proposer, count = self.proposer, batch.num_reqs
        block = proposer.num_query_per_req
        rows = count * block
        if agreed:
            agreed, rows = proposer._build_uniform_batch_dp_sync(agreed, count, block)
        graph, _ = dispatch_cg_and_sync_dp(
            proposer.query_cudagraph_manager,
            count,
            rows,
            block,
            dp_size,
            rank,
            dp_sync_state=agreed,
        )
        proposer.draft_max_seq_len = MAX_LEN
        (metadata,) = proposer._build_uniform_attn_metadata(
            graph, count, block, batch.seq_lens_cpu_upper_bound, step=block, causal=False
        ).values()
        self.check_attention(metadata, graph, [block] * count, [n + block for n in kv_lens])

    def check_attention(self, metadata, graph, rows, kv_lens):
        """The real requests must not notice the padding, and the vendor's length rules hold."""
        if graph.cg_mode == FULL:
            padded = metadata.arguments(graph.num_tokens)
        else:
            padded = metadata.real_requests().arguments()
        ends, table = padded["actual_seq_lengths"], self.tables.input_block_tables[0][: len(rows)]
        real = {"actual_seq_lengths": np.cumsum(rows).tolist(), "actual_seq_lengths_kv": kv_lens}
        assert all(padded[name][: len(rows)] == lengths for name, lengths in real.items())
        assert ends[-1] == (graph.num_tokens if graph.cg_mode == FULL else sum(rows))
        query, caches = self.queries[: ends[-1]], (self.keys, self.keys)
        options = dict(input_layout="TND", block_size=128, scale=0.125, num_key_value_heads=1)
        # This query checks the operator's rules without computing anything.
        torch_npu._npu_fused_infer_attention_score_get_max_workspace(
            query, *caches, **options, **padded
        )
        if len(rows) < len(ends) <= 16:
            attend = torch_npu.npu_fused_infer_attention_score
            result = attend(query, *caches, **options, **padded)[0].cpu()
            expected = attend(query[: sum(rows)], *caches, **options, **real, block_table=table)[0]
            assert torch.allclose(result[: sum(rows)], expected.cpu(), atol=0.02)
            assert result.isfinite().all()
        return ends


def join_the_other_rank(rank, store):
    patches.apply(*patches.IN_WORKER)
    torch.set_default_dtype(torch.bfloat16)
    torch.npu.set_device(rank)
    world = VllmConfig()
    with set_current_vllm_config(world):
        init_distributed_environment(2, rank, store, rank, "hccl")
        world.parallel_config.data_parallel_size = 2
        initialize_model_parallel()


def test_ten_thousand_combinations(configure, checkpoints, target):
    options = dict(max_model_len=MAX_LEN)
    model = configure(target, **options).model_config
    speculations = [None] + [
        configure(
            target,
            speculative_config=checkpoints.speculation(kind, target, draft_sample_method="greedy"),
            **options,
        ).speculative_config
        for kind in ("dflash", "dspark", "dspark-reduced", "eagle3")
    ]

    def rank_main(rank, store):
        join_the_other_rank(rank, store)
        keys, seen = torch.randn(BLOCKS, 128, 64).to("npu"), Counter()
        queries = torch.randn(8192, 1, 64).to("npu")
        for seed in range(CONFIGURATIONS):
            dp_size = 1 + seed % 2
            # Ranks that step together share a configuration; otherwise each draws its own.
            chance = random.Random(f"{seed} {rank if dp_size == 1 else ''}")
            config, on_defaults = random_config(chance, model, speculations, dp_size > 1)
            rig, loads = Rig(config, queries, keys), random.Random(f"loads {seed} {rank}")
            rig.check_plan()
            if on_defaults and rig.mode:
                assert rig.plan.covered == rig.plan.deployment.admitted and rig.plan.fits_streams
            for _ in range(STEPS):
                outcome = rig.check_step(loads, dp_size, rank)
                seen[dp_size, *outcome] += dp_size == 1 or rank == 0
        return seen

    seen = sum(on_two_ranks(rank_main), Counter())
    assert seen.total() >= 10_000
    padded = [seen[size, mode, True] for size in (1, 2) for mode in ("FULL", "PIECEWISE")]
    assert min(padded) > 100
