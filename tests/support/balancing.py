"""Skews a model's routing, and watches the balancer from inside a worker."""

import collections
import hashlib
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

HOT_EXPERT = 5  # The redundant experts start as copies of the first few.


def skew(folder, *references):
    """Every row then chooses the hot expert."""

    def favour(tensors):
        for name, tensor in tensors.items():
            if name.endswith("e_score_correction_bias"):
                tensor[HOT_EXPERT] += 10
        return tensors

    for file in Path(folder).glob("*.safetensors"):
        saved = {name: tensor.clone() for name, tensor in load_file(file).items()}
        save_file(favour(saved), file, metadata={"format": "pt"})
    for reference in references:
        favour(reference.state_dict())


def watch_moves(worker):
    """Notes what the rank has done by each rearrangement, and if requests run at each move."""
    runner = worker.model_runner
    state = runner.eplb_state
    rearrange, step = state.rearrange, state.step
    worker.rearrangements = []
    worker.requests_at_moves = []

    def watched_rearrange():
        worker.rearrangements.append(
            dict(
                loads=[int(each.expert_load_window.sum()) for each in state.model_states.values()],
                rows=list(getattr(worker, "rows_by_layer", {}).values()),
                steps=list(getattr(worker, "seen_steps", ())),
            )
        )
        rearrange()

    def watched_step(*args, **kwargs):
        before = placements(worker)
        step(*args, **kwargs)
        if placements(worker) != before:
            worker.requests_at_moves.append(runner.req_states.num_reqs)

    state.rearrange, state.step = watched_rearrange, watched_step


def placements(worker):
    """By the name of each balanced layer, the logical expert in each physical slot."""
    return {
        layer.layer_name: placement
        for state in worker.model_runner.eplb_state.model_states.values()
        for layer, placement in zip(
            state.model.moe_layers, state.physical_to_logical_map.tolist(), strict=True
        )
    }


def contents(worker):
    """By layer and logical expert, digests of all that this rank's replicas hold."""
    found = {}
    placed = placements(worker)
    for state in worker.model_runner.eplb_state.model_states.values():
        for layer in state.model.moe_layers:
            experts = layer.routed_experts
            count = experts.local_num_experts
            held = [*experts.parameters(), *vars(experts).values()]
            matrices = [t for t in held if torch.is_tensor(t) and t.ndim > 1]
            tensors = [t.cpu() for t in matrices if len(t) == count]  # Not V4's table of tokens.
            for slot in range(count):
                digest = hashlib.sha256()
                for tensor in tensors:
                    digest.update(tensor[slot].contiguous().view(torch.uint8).numpy().tobytes())
                expert = placed[layer.layer_name][layer.moe_config.ep_rank * count + slot]
                found.setdefault((layer.layer_name, expert), set()).add(digest.hexdigest())
    return found


def all_contents(engine):
    merged = {}
    for rank in engine.on_workers(contents):
        for key, digests in rank.items():
            merged.setdefault(key, set()).update(digests)
    assert {len(digests) for digests in merged.values()} == {1}, "Replicas differ."
    return merged


def busiest_over_mean(rows):
    return max(rows) * len(rows) / sum(rows)


def count_rows_by_layer(worker):
    """A grouped product's weights name its layer. Every rank meets the layers in one order."""
    from vllm_ascend.sim.ops import moe

    multiply = moe.multiply_groups
    worker.rows_by_layer = collections.Counter()

    def counting(rows, experts, ends):
        worker.rows_by_layer[experts.data_ptr()] += ends[-1]
        return multiply(rows, experts, ends)

    moe.multiply_groups = counting


def take_rows(engine):
    """The rows since the last call, by rank and layer."""

    def take(worker):
        rows = list(worker.rows_by_layer.values())
        worker.rows_by_layer.subtract(dict(worker.rows_by_layer))
        return rows

    return as_matrix(engine.on_workers(take))


def as_matrix(ranks):
    return torch.tensor(ranks)[:, ::2]  # A layer has two products.


def busiest_over_mean_by_layer(*batches):
    """Each layer of each batch waits for its own busiest rank, which sums of rows would hide."""
    rows = torch.stack(batches).double()
    return (rows.amax(dim=1).sum(dim=0) / rows.mean(dim=1).sum(dim=0)).round(decimals=2).tolist()
