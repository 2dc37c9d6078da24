"""Tells the front end how each step ran, from what the host knows already."""

from typing import Any

from typing_extensions import override
from vllm.compilation.cuda_graph import CUDAGraphStat
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from vllm_ascend.metrics import Step, capacity


class StepReportingRunner(GPUModelRunner):
    execute_model_state: Any

    @override
    def initialize_kv_cache(self, *args: Any, **kwargs: Any) -> None:
        super().initialize_kv_cache(*args, **kwargs)
        self._capacity = capacity(self.vllm_config)  # A hybrid's is settled only now.

    @override
    def prepare_inputs(self, scheduled: Any, requests: Any, graph: Any, *args: Any) -> InputBatch:
        self._graph_mode = graph.cg_mode.name
        return super().prepare_inputs(scheduled, requests, graph, *args)

    @override
    def sample_tokens(self, grammar_output: Any) -> Any:
        if (state := self.execute_model_state) is not None:
            batch, ranks = state.input_batch, state.dp_sync_state
            # Ranks that step together agree on a bound only if none of them has a prompt.
            decodes = ranks.max_query_len is not None if ranks else batch.decode_graph_eligible
            step = Step(self._graph_mode, decodes, *self._capacity)
            real, padded = batch.num_tokens, batch.num_tokens_after_padding
            stats = CUDAGraphStat(real, padded, padded - real, str(step))
            self.execute_model_state = state._replace(cudagraph_stats=stats)
        return super().sample_tokens(grammar_output)
