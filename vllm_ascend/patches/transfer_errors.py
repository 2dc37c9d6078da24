"""Tells a client why its KV cache did not arrive, and as soon as one worker knows.

Cause: a connector can report only that a load failed, and the client gets "Internal server error".
Remove when it can give a reason.
"""

from vllm.outputs import RequestError
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.outputs import ModelRunnerOutput

from vllm_ascend.transfer.mooncake.failures import sentences_in

update_from_output = Scheduler.update_from_output


def _explain_first(
    self: Scheduler, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
) -> dict[int, EngineCoreOutputs]:
    transfers = model_runner_output.kv_connector_output
    if transfers is not None and not self.recompute_kv_load_failures:
        for req_id, sentence in sentences_in(transfers.kv_connector_worker_meta).items():
            # Despite its name, this is how the scheduler ends any request with a message.
            self.grammar_compile_error_reqs[req_id] = RequestError("kv_transfer_failed", sentence)
    return update_from_output(self, scheduler_output, model_runner_output)


def apply() -> None:
    Scheduler.update_from_output = _explain_first
