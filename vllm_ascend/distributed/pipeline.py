"""What a pipeline needs beyond vLLM's own transfers."""

import itertools
from typing import Any

import torch
import torch.distributed as dist
from typing_extensions import override
from vllm.distributed import get_pp_group, model_parallel_is_initialized
from vllm.distributed.pp_transport import PPBroadcast


class PromptBroadcast(PPBroadcast):
    """vLLM's broadcast of the samples, under a class whose receives it posts at once.

    It puts off NCCL's, and with three stages leaves one unposted after warm-up and whenever it
    idles. The last stage would wait for that one, until HCCL's timeout.
    """

    def __init__(self, deferred: PPBroadcast) -> None:
        self._broadcast = deferred

    @override
    def send(self, tensors: dict[str, torch.Tensor]) -> None:
        self._broadcast.send(tensors)

    @override
    def recv(self, shapes: dict[str, tuple[int, ...]]) -> dict[str, torch.Tensor]:
        return self._broadcast.recv(shapes)


def open_communicators(handler: Any) -> None:
    """Connects the stages as groups.py does the ranks, and before memory is profiled."""
    group, token = get_pp_group(), torch.zeros(1, dtype=torch.int64, device=handler.device)
    group.barrier()
    if not group.is_first_rank:
        dist.recv(token, group.prev_rank, group.device_group)
    if not group.is_last_rank:
        dist.send(token, group.next_rank, group.device_group)
    dist.broadcast(token, group.last_rank, handler.broadcasts["sampled"].group)
    handler.broadcasts = {name: PromptBroadcast(b) for name, b in handler.broadcasts.items()}


@torch.inference_mode()
def warm_up_updates(runner: Any) -> None:
    """vLLM's warm-up ends before an earlier stage has taken in each shape of samples."""
    steps, device = runner.num_speculative_steps, runner.device
    widths, drafted = {1, steps + 1}, {False, steps > 0}
    # The two counts share a tensor, and Triton compiles for whether the second is aligned.
    for requests, width, has_drafts in itertools.product((1, 4), widths, drafted):
        tokens = torch.zeros(requests, width, dtype=torch.int64, device=device)
        counts = tokens.new_zeros(2, requests, dtype=torch.int32)
        drafts = tokens.new_zeros(requests, steps) if has_drafts else None
        nobody = tokens.new_full((requests,), -1)
        runner.postprocess_sampled(nobody, tokens, *counts, draft_tokens=drafts)


def in_every_stage(names: set[str]) -> set[str]:
    """Those of `names` that each stage has too. All must call it."""
    if not model_parallel_is_initialized() or (group := get_pp_group()).world_size == 1:
        return names
    of_stages = [names] * group.world_size
    dist.all_gather_object(of_stages, names, group.cpu_group)
    return names.intersection(*of_stages)
