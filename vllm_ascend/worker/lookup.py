"""The model runner under `"lookup": true`. It verifies only what was proposed, and counts it."""

from dataclasses import replace
from typing import cast

from torch import Tensor
from typing_extensions import override
from vllm.v1.core.sched.output import GrammarOutput
from vllm.v1.outputs import AsyncModelRunnerOutput, KVConnectorOutput, ModelRunnerOutput
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.sample.output import SamplerOutput

from vllm_ascend.graph.stats import StepStat
from vllm_ascend.kernels.runner.lookup_inputs import hide_unproposed
from vllm_ascend.spec_decode.lookup import LookupProposer
from vllm_ascend.worker.runner import AscendModelRunner


class LookupOutput(AsyncModelRunnerOutput):
    """Lookup's starts come to the host in vLLM's copy of the drafted counts. This parts them."""

    def __init__(self, output: AsyncModelRunnerOutput) -> None:
        self._output = output

    @override
    def get_output(self) -> ModelRunnerOutput:
        output = self._output.get_output()
        pairs = cast(list[list[int]] | None, output.num_drafted_tokens_per_req)
        if pairs is None:
            return output
        output.num_drafted_tokens_per_req = [num_proposed for num_proposed, _ in pairs]

        assert output.num_verified_tokens_per_req and output.sampled_token_ids
        proposed = accepted = 0
        for (_, start), num_verified, sampled in zip(
            pairs, output.num_verified_tokens_per_req, output.sampled_token_ids, strict=True
        ):
            if num_verified > start:
                proposed += num_verified - start
                accepted += max(len(sampled) - 1 - start, 0)
        assert isinstance(output.cudagraph_stats, StepStat)
        output.cudagraph_stats = replace(
            output.cudagraph_stats, lookup_proposed=proposed, lookup_accepted=accepted
        )
        return output

    @override
    def get_kv_connector_output(self) -> KVConnectorOutput | None:
        return self._output.get_kv_connector_output()


class LookupModelRunner(AscendModelRunner):
    @override
    def sample(
        self, hidden_states: Tensor, input_batch: InputBatch, grammar_output: GrammarOutput | None
    ) -> tuple[SamplerOutput, Tensor, Tensor]:
        self._draft_counts: tuple[Tensor | None, Tensor | None] = None, None
        if input_batch.num_draft_tokens_per_req is not None:
            assert isinstance(self.speculator, LookupProposer)
            input_ids, counts, verified = hide_unproposed(
                input_batch, self.req_states.draft_tokens, self.speculator.proposals
            )
            self._draft_counts = counts, verified
            input_batch = replace(input_batch, input_ids=input_ids)
        return super().sample(hidden_states, input_batch, grammar_output)

    @override
    def _get_num_drafted_and_verified(
        self, input_batch: InputBatch
    ) -> tuple[Tensor | None, Tensor | None]:
        return self._draft_counts

    @override
    def sample_tokens(
        self, grammar_output: GrammarOutput | None
    ) -> AsyncModelRunnerOutput | ModelRunnerOutput | None:
        output = super().sample_tokens(grammar_output)
        return LookupOutput(output) if isinstance(output, AsyncModelRunnerOutput) else output
