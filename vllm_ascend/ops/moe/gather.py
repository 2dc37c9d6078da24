"""Shows every rank's rows to every rank's experts, for the steps that MC2 does not take."""

import bisect
import functools
from collections.abc import Callable

import torch
from torch import Tensor
from vllm.distributed import GroupCoordinator

from vllm_ascend.ops.moe.routing import Routes


@functools.lru_cache(maxsize=8)
def slices(sizes: tuple[int, ...], max_rows: int, top_k: int) -> list[tuple[int, list[int]]]:
    """Cuts all ranks' rows at the same places, so that no slice has more than `max_rows` in all.

    Returns where each slice starts, and how many rows each rank has in it.
    """
    # Collectives pad every rank to the longest. That must take less than the experts' copies do.
    max_length = max_rows * max(top_k // 2, 1) // len(sizes)

    def slice_sizes(start: int, length: int) -> list[int]:
        return [min(max(size - start, 0), length) for size in sizes]

    def longest_slice(start: int) -> int:
        lengths = range(1, max_length + 1)
        return bisect.bisect_right(lengths, max_rows, key=lambda n: sum(slice_sizes(start, n)))

    found = []
    start = 0
    while start < max(sizes):
        length = longest_slice(start)
        found.append((start, slice_sizes(start, length)))
        start += length
    return found


def through_all_ranks(
    group: GroupCoordinator,
    sizes: list[int],
    max_rows: int,
    x: Tensor,
    routes: Routes,
    local_experts: Callable[[Tensor, Routes], Tensor],
) -> Tensor:
    """The sum over the group of what `local_experts` gives for this rank's rows."""
    top_k = routes.topk_ids.shape[1]
    # In one tensor, the weights and the ids take one collective.
    choices = torch.cat([routes.topk_weights.float().view(torch.int32), routes.topk_ids], dim=1)

    def local_share(own: slice, slice_sizes: list[int]) -> Tensor:
        all_rows, all_choices = group.all_gatherv([x[own], choices[own]], sizes=slice_sizes)
        topk_weights, topk_ids = all_choices.split(top_k, dim=1)
        return local_experts(all_rows, Routes(topk_weights.view(torch.float32), topk_ids, None))

    results = []
    for start, slice_sizes in slices(tuple(sizes), max_rows, top_k):
        own = slice(start, start + slice_sizes[group.rank_in_group])
        results.append(
            group.reduce_scatterv(local_share(own, slice_sizes), dim=0, sizes=slice_sizes)
        )
    return results[0] if len(results) == 1 else torch.cat(results)
