"""The official plugin's `dynamic_eplb`, as vLLM's --enable-eplb."""

from collections.abc import Iterator
from typing import Any

from vllm.config import VllmConfig
from vllm.config.utils import replace
from vllm.platforms import current_platform

from vllm_ascend.deployment import migration

# The official plugin's defaults. It counts for the first number of steps, and plans for the second.
COUNTING_STEPS = 600
PLANNING_STEPS = 50


def _official_settings(config: VllmConfig) -> dict[str, Any] | None:
    assert isinstance(config.additional_config, dict)
    return migration.balancer_settings(config.additional_config)


def _can_balance(config: VllmConfig) -> bool:
    parallel = config.parallel_config
    num_ranks = parallel.tensor_parallel_size * parallel.data_parallel_size
    return parallel.enable_expert_parallel and num_ranks > 1


def adopt_official_keys(config: VllmConfig) -> None:
    """If --enable-eplb is given too, it and --eplb-config decide."""
    settings = _official_settings(config)
    parallel = config.parallel_config
    if settings is None or parallel.enable_eplb or not _can_balance(config):
        return
    window_size = int(settings.get("expert_heat_collection_interval", COUNTING_STEPS))
    planning_steps = int(settings.get("algorithm_execution_interval", PLANNING_STEPS))
    parallel.enable_eplb = True
    parallel.eplb_config = replace(
        parallel.eplb_config, window_size=window_size, step_interval=window_size + planning_steps
    )
    if num_redundant_experts := int(settings.get("num_redundant_experts") or 0):
        parallel.eplb_config = replace(
            parallel.eplb_config, num_redundant_experts=num_redundant_experts
        )
    else:  # vLLM then takes the fewest that give all ranks as many experts.
        parallel.eplb_config.num_redundant_experts = None  # type: ignore[assignment]
    # vLLM has passed these steps by now, with the balancer off.
    current_platform.check_and_update_eplb_config(parallel)
    parallel.compute_eplb_num_redundant_experts(config.model_config.get_num_experts())
    config.model_config.verify_eplb_config(parallel)


def causes(config: VllmConfig) -> Iterator[str]:
    if _official_settings(config) is not None and not _can_balance(config):
        yield (
            "dynamic_eplb in --additional-config moves experts between cards, and so needs "
            "--enable-expert-parallel over two or more. Add them, or remove it."
        )


def notes(config: VllmConfig) -> Iterator[str]:
    if _official_settings(config) is not None:
        eplb = config.parallel_config.eplb_config
        yield (
            "dynamic_eplb in --additional-config runs vLLM's balancer, as --enable-eplb "
            f"--eplb-config.window_size {eplb.window_size} --eplb-config.step_interval "
            f"{eplb.step_interval} --eplb-config.num_redundant_experts "
            f"{eplb.num_redundant_experts} would."
        )
