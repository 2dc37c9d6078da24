"""The worker: device set-up and memory accounting."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from typing_extensions import override
from vllm import envs
from vllm.distributed import get_pp_group
from vllm.logger import init_logger
from vllm.platforms import current_platform
from vllm.platforms.interface import set_assigned_physical_gpu_ids
from vllm.utils.gc_utils import freeze_gc_heap
from vllm.utils.mem_utils import MemorySnapshot, format_gib
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.worker.gpu_worker import Worker, init_worker_distributed_environment
from vllm.v1.worker.utils import request_memory
from vllm.v1.worker.worker_base import CompilationTimes

from vllm_ascend import patches
from vllm_ascend.deployment.memory import estimates
from vllm_ascend.deployment.memory.account import Account, count_stages, tightest
from vllm_ascend.deployment.memory.advice import check_fit, state_limit
from vllm_ascend.deployment.memory.host import check_host_fit
from vllm_ascend.deployment.memory.skeleton import Unbuildable
from vllm_ascend.deployment.plan import report
from vllm_ascend.deployment.plan.config import plan_of
from vllm_ascend.deployment.plan.model import Plan
from vllm_ascend.deployment.plan.stages import stages_of
from vllm_ascend.deployment.plan.states import limit_sequences
from vllm_ascend.deployment.refusals.config import notes
from vllm_ascend.device.runtime import current_chip
from vllm_ascend.distributed.groups import limit_buffers
from vllm_ascend.distributed.pipeline import warm_up_updates
from vllm_ascend.spec_decode.options import uses_lookup
from vllm_ascend.transfer import connectors
from vllm_ascend.worker.captured import graphs_of
from vllm_ascend.worker.common_graphs import adopt_the_fewest_graphs
from vllm_ascend.worker.lookup import LookupModelRunner
from vllm_ascend.worker.profiler import NpuProfiler, check_profiler_config
from vllm_ascend.worker.runner import AscendModelRunner

logger = init_logger(f"vllm.{__name__}")


class AscendWorker(Worker):
    @override
    def _validate_profiler_config(self) -> None:
        check_profiler_config(self.profiler_config)

    @override
    def init_device(self) -> None:
        patches.apply(*patches.IN_WORKER)
        connectors.prepare_worker(self.vllm_config)
        parallel = self.parallel_config
        assigned = parallel.assigned_physical_gpu_ids
        # Off CUDA, vLLM's launcher has already given each data-parallel rank only its own cards.
        if assigned is None or len(assigned) > parallel.local_world_size:
            self.local_rank = parallel.get_local_gpu_index(self.local_rank)
        if assigned is not None:
            set_assigned_physical_gpu_ids(assigned)
        elif self.local_rank >= torch.npu.device_count():
            raise ValueError(
                f"Rank {self.local_rank} has no NPU: {torch.npu.device_count()} are visible. "
                "Lower the parallel sizes, or list more in ASCEND_RT_VISIBLE_DEVICES."
            )
        index = current_platform.logical_device_id_to_visible_device_id(self.local_rank)
        self.device = torch.device("npu", index)
        current_platform.set_device(self.device)
        if parallel.world_size_across_dp > 1:
            limit_buffers()
        init_worker_distributed_environment(
            self.vllm_config,
            rank=self.rank,
            distributed_init_method=self.distributed_init_method,
            local_rank=index,
            backend="hccl",
        )
        adopt_the_fewest_graphs(self.vllm_config)
        for note in notes(self.vllm_config):  # Every process rebuilds the configuration.
            logger.warning_once("%s", note, scope="global")
        set_random_seed(self.model_config.seed)
        freeze_gc_heap()  # Start-up collects garbage many times.
        self.init_snapshot = MemorySnapshot(device=self.device)
        self.requested_memory = request_memory(self.init_snapshot, self.cache_config)
        self._plan_memory()
        self._init_workspace_and_model_runner()
        if self.profiler_config.profiler:  # vLLM makes its own only if it finds none.
            self.profiler = NpuProfiler(self.profiler_config, self.local_rank)

    @override
    def _make_model_runner(self) -> AscendModelRunner:
        if uses_lookup(self.speculative_config):
            return LookupModelRunner(self.vllm_config, self.device)
        return AscendModelRunner(self.vllm_config, self.device)

    @override
    def _maybe_get_memory_pool_context(self, tag: str) -> AbstractContextManager[None]:
        return nullcontext()  # Pools serve sleep mode, which is refused.

    def _plan(self) -> Plan:
        stage = stages_of(self.vllm_config)[get_pp_group().rank_in_group]
        return plan_of(self.vllm_config, current_chip(), stage)

    def _plan_memory(self) -> None:
        """Refuses what `plan` is sure of, before any weights are downloaded."""
        check_host_fit(self.vllm_config)
        self._account: Account | None = None
        self._planning_error: Unbuildable | None = None
        try:
            stages = count_stages(self.vllm_config, self.init_snapshot.total_memory)
        except Unbuildable as error:
            self._planning_error = error
            return
        self._account = stages[get_pp_group().rank_in_group]
        tightest_stage = tightest(stages)
        check_fit(tightest_stage, trust_estimates=False)
        if self.rank == 0 and (limit := state_limit(tightest_stage)):
            logger.warning("%s", limit)
        limit_sequences(self.vllm_config, min(stage.most_sequences for stage in stages))

    @override
    def load_model(self, **kwargs: Any) -> None:
        try:
            with self._explaining_shortage():
                super().load_model(**kwargs)
        except Exception as error:
            # If planning failed in the same way, its error is the one that explains the cause.
            if self._planning_error and type(error) is type(self._planning_error.__cause__):
                raise ValueError(str(self._planning_error)) from error
            raise

    @contextmanager
    def _explaining_shortage(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            if self._account:
                check_fit(self._account, trust_estimates=True)
            raise

    @override
    def determine_available_memory(self) -> int:
        with self._explaining_shortage():
            available = self._profile()
        account = self._account
        if account is None:
            return available
        if not account.fixed_cache and available < account.cache_needed:
            # Where the estimate was too low, the advice must follow the profile.
            missed = max(account.room - available, 0)
            account = replace(account, activations=account.activations + missed)
            check_fit(account, trust_estimates=True)
        addressable = account.addressable(available)
        if addressable < available:
            logger.info_once(
                "The KV cache takes only the %s GiB that attention can address.",
                format_gib(addressable),
            )
            return addressable
        return available

    def _profile(self) -> int:
        """vLLM sets nothing aside for large results, nor here for graphs."""
        available = super().determine_available_memory()
        if self.cache_config.kv_cache_memory_bytes:  # The user has sized the cache.
            return available
        if get_pp_group().is_last_rank:
            available -= estimates.unprofiled(self.vllm_config)
            self.available_kv_cache_memory_bytes = available
        if envs.VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS:
            queues = estimates.piece_queues(self._plan())
            self.cudagraph_memory_estimate = self.model_runner.profile_cudagraph_memory() + queues
            available -= self.cudagraph_memory_estimate
            self.available_kv_cache_memory_bytes = available
            logger.info_once("KV cache memory left beside graphs: %s GiB", format_gib(available))
        return available

    @override
    def initialize_from_config(self, kv_cache_config: KVCacheConfig) -> None:
        with self._explaining_shortage():
            super().initialize_from_config(kv_cache_config)

    @override
    def compile_or_warm_up_model(self) -> CompilationTimes:
        if not get_pp_group().is_last_rank and not self.model_runner.is_pooling_model:
            warm_up_updates(self.model_runner)
        with self._explaining_shortage():
            times = super().compile_or_warm_up_model()
        plan = self._plan()
        if self.rank == 0:
            logger.info("%s plan: %s.", current_chip().name, report.summary(plan))
        target_graphs = list(graphs_of(self.model_runner))
        draft_graphs = list(graphs_of(self.model_runner.speculator))
        for sentence in report.departures(plan, target_graphs, draft_graphs):
            logger.warning_once("%s", sentence)
        return times
