"""Faults to plant in a running engine with `on_workers`, to show that a judge would find them.

Weights change in place, so that graphs see the change.
"""

import torch


def reverse_scales(suffix):
    """Gives each channel of the target's int8 layers with this name another channel's scale.

    It is a mild fault: in a random matrix those scales differ by about a fifth.
    """

    @torch.inference_mode()
    def plant(worker):
        modules = worker.model_runner.get_model().named_modules()
        layers = [module for name, module in modules if name.endswith(suffix)]
        assert layers
        for layer in layers:
            layer.scales.copy_(layer.scales.flip(0))

    return plant


def give_the_draft_other_rows_states(worker):
    """Each row gets the target's states of the row before it. The answers stay right."""
    proposer = worker.model_runner.speculator
    propose = proposer.propose

    def off_by_one(*args, **kwargs):
        if kwargs.get("dummy_run"):
            return propose(*args, **kwargs)
        batch, metadata, slots, last, auxiliary, *others = args
        auxiliary = auxiliary and [states.roll(1, 0) for states in auxiliary]
        return propose(batch, metadata, slots, last.roll(1, 0), auxiliary, *others, **kwargs)

    proposer.propose = off_by_one


@torch.inference_mode()
def misplace_the_second_ranks_experts(worker):
    """On the second data-parallel rank, each expert gets its neighbour's last matrix."""
    if worker.parallel_config.data_parallel_index == 1:
        for name, weight in worker.model_runner.get_model().named_parameters():
            if name.endswith("w2_weight"):
                weight.copy_(weight.roll(1, 0))
