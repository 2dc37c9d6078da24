"""What a pipeline needs beyond vLLM's own transfers."""

import itertools
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from typing_extensions import override
from vllm.distributed import get_pp_group, model_parallel_is_initialized
from vllm.distributed.pp_transport import NcclBroadcast, PPBroadcast

if TYPE_CHECKING:  # Loading a checkpoint imports this module, and needs no runner.
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner
    from vllm.v1.worker.gpu.pp_utils import PPHandler


class ImmediateBroadcast(PPBroadcast):
    """Wraps vLLM's broadcast of the samples, so that vLLM posts each receive at once.

    vLLM defers the receives of its `NcclBroadcast`, and of no other class. With three stages, that
    leaves one unposted after warm-up and whenever the engine idles. The last stage would wait for
    it until HCCL timed out.
    """

    def __init__(self, deferred: PPBroadcast) -> None:
        self._broadcast = deferred

    @override
    def send(self, tensors: dict[str, torch.Tensor]) -> None:
        self._broadcast.send(tensors)

    @override
    def recv(self, shapes: dict[str, tuple[int, ...]]) -> dict[str, torch.Tensor]:
        return self._broadcast.recv(shapes)


def open_communicators(handler: "PPHandler") -> None:
    """Connects the stages before memory is profiled, as groups.py connects the ranks of a stage."""
    group = get_pp_group()
    token = torch.zeros(1, dtype=torch.int64, device=handler.device)
    group.barrier()
    if not group.is_first_rank:
        dist.recv(token, group.prev_rank, group.device_group)
    if not group.is_last_rank:
        dist.send(token, group.next_rank, group.device_group)
    samples = handler.broadcasts["sampled"]
    assert isinstance(samples, NcclBroadcast)
    dist.broadcast(token, group.last_rank, samples.group)
    handler.broadcasts = {
        name: ImmediateBroadcast(broadcast) for name, broadcast in handler.broadcasts.items()
    }


@torch.inference_mode()
def warm_up_updates(runner: "GPUModelRunner") -> None:
    """vLLM's warm-up ends before an earlier stage has taken in each shape of samples."""
    num_steps = runner.num_speculative_steps
    # The two counts share a tensor, and Triton compiles for whether the second is aligned.
    batch_sizes = (1, 4)
    sample_lens = {1, num_steps + 1}
    with_drafts = {False, num_steps > 0}
    for num_reqs, sample_len, has_drafts in itertools.product(
        batch_sizes, sample_lens, with_drafts
    ):
        sampled_tokens = torch.zeros(num_reqs, sample_len, dtype=torch.int64, device=runner.device)
        num_sampled, num_rejected = sampled_tokens.new_zeros(2, num_reqs, dtype=torch.int32)
        draft_tokens = sampled_tokens.new_zeros(num_reqs, num_steps) if has_drafts else None
        runner.postprocess_sampled(
            idx_mapping=sampled_tokens.new_full((num_reqs,), -1),  # No request's state changes.
            sampled_tokens=sampled_tokens,
            num_sampled=num_sampled,
            num_rejected=num_rejected,
            draft_tokens=draft_tokens,
        )
    # After a chunk that does not end its prompt, a hybrid is given a count and not a tensor.
    no_request = torch.full((1,), -1, dtype=torch.int64, device=runner.device)
    runner.model_state.postprocess_state(no_request, 0)


def in_every_stage(names: set[str]) -> set[str]:
    """Those of `names` that every other stage has too. All stages must call it."""
    if not model_parallel_is_initialized():
        return names
    group = get_pp_group()
    if group.world_size == 1:
        return names
    names_by_stage = [names] * group.world_size
    dist.all_gather_object(names_by_stage, names, group.cpu_group)
    return names.intersection(*names_by_stage)
