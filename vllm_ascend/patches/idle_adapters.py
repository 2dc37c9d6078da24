"""Gives an idle data-parallel rank the graph without adapters.

Cause: vLLM gives every dummy step the graph with them, and the busy ranks would wait for it.
Remove when it chooses by the step's own adapters.
"""

from vllm.config import LoRAConfig
from vllm.v1.worker.gpu import model_runner
from vllm.v1.worker.gpu.lora_utils import LoraState, get_num_active_loras_for_dispatch


def _none_when_idle(
    lora_config: LoRAConfig | None, lora_state: LoraState, req_ids: list[str], dummy_run: bool
) -> int:
    if dummy_run:
        return 0
    return get_num_active_loras_for_dispatch(lora_config, lora_state, req_ids, dummy_run)


def apply() -> None:
    model_runner.get_num_active_loras_for_dispatch = _none_when_idle
