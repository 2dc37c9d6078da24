"""Tells the front end how each step ran, from what the host knows already."""

from typing import Any

from typing_extensions import override
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.outputs import AsyncModelRunnerOutput, ModelRunnerOutput
from vllm.v1.worker.gpu.async_utils import AsyncPoolingOutput
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_runner import BatchReqState, GPUModelRunner

from vllm_ascend.graph.stats import StepStat
from vllm_ascend.metrics import capacity


class StepReportingRunner(GPUModelRunner):
    @override
    def initialize_kv_cache(self, *args: Any, **kwargs: Any) -> None:
        super().initialize_kv_cache(*args, **kwargs)
        # A hybrid's capacity depends on its cache, so it is settled only now.
        self._num_admitted, self._num_covered = capacity(self.vllm_config)

    @override
    def prepare_inputs(
        self,
        scheduler_output: SchedulerOutput,
        batch_req_state: BatchReqState,
        batch_desc: BatchExecutionDescriptor,
        num_active_loras: int,
    ) -> InputBatch:
        self._graph_mode = batch_desc.cg_mode.name
        return super().prepare_inputs(
            scheduler_output, batch_req_state, batch_desc, num_active_loras
        )

    @override
    def sample_tokens(
        self, grammar_output: GrammarOutput | None
    ) -> AsyncModelRunnerOutput | ModelRunnerOutput | None:
        state = self.execute_model_state
        if state is not None:
            batch = state.input_batch
            if state.dp_sync_state:
                # Ranks that step together agree on a bound only if none of them has a prompt.
                decode_only = state.dp_sync_state.max_query_len is not None
            else:
                decode_only = batch.decode_graph_eligible
            stats = self._stats_of(batch, decode_only)
            self.execute_model_state = state._replace(cudagraph_stats=stats)
        return super().sample_tokens(grammar_output)

    @override
    def pool(self) -> AsyncModelRunnerOutput | ModelRunnerOutput | None:
        state = self.execute_model_state
        output = super().pool()
        if state is not None and isinstance(output, AsyncPoolingOutput):
            stats = self._stats_of(state.input_batch, decode_only=False)
            output.model_runner_output.cudagraph_stats = stats
        return output

    def _stats_of(self, batch: InputBatch, decode_only: bool) -> StepStat:
        return StepStat(
            num_unpadded_tokens=batch.num_tokens,
            num_padded_tokens=batch.num_tokens_after_padding,
            num_paddings=batch.num_tokens_after_padding - batch.num_tokens,
            runtime_mode=self._graph_mode,
            decode_only=decode_only,
            admitted=self._num_admitted,
            covered=self._num_covered,
        )
