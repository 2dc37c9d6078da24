"""What to tell a user whose deployment does not fit, or admits fewer requests than they asked."""

import copy
from collections.abc import Iterator
from contextlib import suppress

from typing_extensions import override
from vllm.utils.mem_constants import GiB_bytes, MiB_bytes

from vllm_ascend.attention.cache_dtype import INT8
from vllm_ascend.deployment import int8_cache
from vllm_ascend.deployment.memory.account import Account, count_memory
from vllm_ascend.deployment.memory.skeleton import Unbuildable
from vllm_ascend.deployment.plan.report import Limit
from vllm_ascend.deployment.refusals.parallel import tensor_parallel_sizes
from vllm_ascend.device.chips import BLOCK_SIZE

MORE_CARDS = "Add data or pipeline parallelism."


class DoesNotFit(ValueError):
    def __init__(self, message: str, account: Account) -> None:
        super().__init__(message)
        self.account = account

    @override
    def __reduce__(self) -> tuple[type[ValueError], tuple[str]]:
        return ValueError, (str(self),)  # A worker's error may be pickled.


def check_fit(account: Account, trust_estimates: bool) -> None:
    """Without `trust_estimates`, it refuses only what could not start whatever the profile says."""
    if account.fixed_cache:
        flag, size = account.fixed_cache
        needed = account.request_bytes(account.least_len)
        if size < needed:
            fixes = ["a larger value", *_shorter(account, size)]
            raise DoesNotFit(
                f"{flag} gives the KV cache {_size(size)}, and one request of {account.least_len} "
                f"tokens needs {_size(needed)}. {_use(fixes)}",
                account,
            )
    room = account.room if trust_estimates else account.budget - account.models
    if account.cache_needed > room:
        raise DoesNotFit(_shortage(account), account)
    if account.fixed_cache:
        _check_addressable(account, *account.fixed_cache)


def _check_addressable(account: Account, flag: str, size: int) -> None:
    if size // account.block_bytes <= account.blocks:
        return
    most = account.blocks * account.block_bytes
    counts_blocks = account.config.cache_config.num_gpu_blocks_override is not None
    raise DoesNotFit(
        f"{flag} gives the KV cache {_size(size)}, and Ascend's attention can address only "
        f"{_size(most)} of this model's. Drop it, or use at most "
        f"{account.blocks if counts_blocks else most}.",
        account,
    )


def state_limit(account: Account) -> Limit | None:
    """If recurrent states leave room for fewer requests than were asked for, it says so."""
    scheduler = account.config.scheduler_config
    asked = scheduler.max_num_active_seqs or scheduler.max_num_seqs
    admitted = account.admitted()
    if admitted >= asked:
        return None

    admitted_with = {}
    for draft_tokens in (7, 3, 1):
        if draft_tokens < account.config.num_spec_tokens_for_verification:
            admitted_with[f"num_speculative_tokens {draft_tokens}"] = account.admitted(draft_tokens)
    if account.fixed_cache is None:
        for size, wider in _split_over(account, _larger_parallel_sizes(account)[:1]):
            admitted_with[f"--tensor-parallel-size {size}"] = wider.admitted()
    fixes = [
        f"{setting} admits about {min(requests, asked)}"
        for setting, requests in admitted_with.items()
        if requests > admitted
    ]
    return Limit(
        f"Each request holds {account.state_bytes / GiB_bytes:.2f} GiB of recurrent states on a "
        f"card, so the cache admits about {admitted} of {asked} requests.",
        f"{'; '.join(fixes)}." if fixes else "A larger cache admits more.",
    )


def _shortage(account: Account) -> str:
    card = f"a card's {_size(account.card)}"
    if account.fixed_cache:
        cache = f"the KV cache of {account.fixed_cache[0]}"
        one_request_fits = account.room >= account.request_bytes(account.least_len)
        fixes = ["a smaller cache"] if one_request_fits else []
    else:
        share = account.config.cache_config.resolved_gpu_memory_utilization
        card = f"the {_size(account.budget)} that --gpu-memory-utilization {share} gives of {card}"
        cache = f"the KV cache for one request of {account.least_len} tokens"
        fixes = _shorter(account, account.room)
        if _fits_in_int8(account):
            fixes.append(int8_cache.FLAG)
    if account.cache_needed < account.room + account.skeleton.adapters:
        slots = _size(account.skeleton.adapters)
        fixes.append(f"a lower --max-loras or --max-lora-rank (slots are {slots} of the weights)")
    if size := _smallest_parallel_size(account):
        fixes.insert(0, f"--tensor-parallel-size {size} (the smallest that fits)")
    if account.cache_needed <= account.budget - account.models and not fixes:
        fixes = ["a lower --max-num-seqs and --max-num-batched-tokens"]
    stage = account.skeleton.stage
    subject = f"Pipeline stage {stage.number}" if stage.neighbours else "The model"
    advice = _use(fixes) if fixes else f"No --tensor-parallel-size makes it fit. {MORE_CARDS}"
    return (
        f"{subject} does not fit in {card}: weights take {_size(account.models)}, {cache} "
        f"{_size(account.cache_needed)}, and activations and graphs an estimated "
        f"{_size(account.activations + account.graphs)}. {advice}"
    )


def _shorter(account: Account, cache_bytes: int) -> list[str]:
    length = account.longest_request(cache_bytes)
    return [f"--max-model-len {length}"] if length >= BLOCK_SIZE else []


def _fits_in_int8(account: Account) -> bool:
    config = account.config
    if account.room <= 0 or int8_cache.is_wanted(config) or not int8_cache.is_possible(config):
        return False
    config = copy.deepcopy(config)
    config.cache_config.cache_dtype = INT8
    return count_memory(config, account.card).fits


def _smallest_parallel_size(account: Account) -> int | None:
    tp_size = account.config.parallel_config.tensor_parallel_size
    sharded_bytes = account.models
    if not account.fixed_cache:
        sharded_bytes += account.cache_needed
    # Nothing shrinks faster than evenly, so a size that fails even then needs no building.
    candidates = [
        size
        for size in _larger_parallel_sizes(account)
        if sharded_bytes * tp_size // size <= account.budget
    ]
    return next((size for size, wider in _split_over(account, candidates) if wider.fits), None)


def _larger_parallel_sizes(account: Account) -> list[int]:
    tp_size = account.config.parallel_config.tensor_parallel_size
    return [size for size in tensor_parallel_sizes(account.config) if size > tp_size]


def _split_over(account: Account, sizes: list[int]) -> Iterator[tuple[int, Account]]:
    """The same deployment at each tensor-parallel size at which it can be built."""
    for size in sizes:
        with suppress(ValueError, Unbuildable):
            yield size, count_memory(account.config, account.card, size)


def _use(fixes: list[str]) -> str:
    return f"Use {', or '.join(fixes)}."


def _size(size: int) -> str:
    if size < GiB_bytes // 10:
        return f"{size / MiB_bytes:.2f} MiB"
    return f"{size / GiB_bytes:.2f} GiB"
