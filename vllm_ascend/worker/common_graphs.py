"""Gives all ranks the same graphs, although each machine chose them for its own driver."""

from dataclasses import fields

import torch.distributed as dist
from vllm.config import CompilationConfig, VllmConfig
from vllm.distributed import get_world_group

from vllm_ascend.deployment.plan.config import plan_of
from vllm_ascend.device.runtime import current_chip

# What depends on a card's streams, with what vLLM derives from it.
SETTINGS = (
    "cudagraph_mode",
    *(field.name for field in fields(CompilationConfig) if "cudagraph_capture" in field.name),
)


def adopt_the_fewest_graphs(config: VllmConfig) -> None:
    """Every rank must call it. Ranks that captured different sizes would hang in a collective."""
    world = get_world_group()
    if world.world_size == 1:
        return
    compilation = config.compilation_config
    settings = {name: getattr(compilation, name) for name in SETTINGS}
    own_choice = plan_of(config, current_chip()).num_graphs, settings
    choices = [own_choice] * world.world_size
    dist.all_gather_object(choices, own_choice, group=world.cpu_group)
    _, fewest = min(choices, key=lambda choice: choice[0])
    for name, value in fewest.items():
        setattr(compilation, name, value)
