"""The refusal of a deployment that does not fit, which `plan` and the worker share."""

from contextlib import suppress

from vllm.utils.mem_constants import GiB_bytes, MiB_bytes

from vllm_ascend.device.chips import BLOCK_SIZE
from vllm_ascend.memory.account import Account, count
from vllm_ascend.memory.skeleton import Unbuildable
from vllm_ascend.refusals.parallel import tensor_parallel_sizes

MORE_STAGES = "Try a larger --pipeline-parallel-size."


def check_fit(account: Account, trust_estimates: bool) -> None:
    """Without `trust_estimates`, it refuses only what could not start whatever the profile says."""
    if account.fixed_cache:
        flag, size = account.fixed_cache
        if size < (needed := account.request_bytes(account.least_len)):
            fixes = ["a larger value", *_shorter(account, size)]
            raise ValueError(
                f"{flag} gives the KV cache {_size(size)}, and one request of {account.least_len} "
                f"tokens needs {_size(needed)}. {_use(fixes)}"
            )
    room = account.room if trust_estimates else account.budget - account.models
    if account.cache_needed > room:
        raise ValueError(_shortage(account))


def _shortage(account: Account) -> str:
    card = f"a card's {_size(account.card)}"
    if account.fixed_cache:
        cache = f"the KV cache of {account.fixed_cache[0]}"
        fixes = ["a smaller cache"] * (account.room >= account.request_bytes(account.least_len))
    else:
        share = account.config.cache_config.resolved_gpu_memory_utilization
        card = f"the {_size(account.budget)} that --gpu-memory-utilization {share} gives of {card}"
        cache = f"the KV cache for one request of {account.least_len} tokens"
        fixes = _shorter(account, account.room)
    if size := _smallest_parallel_size(account):
        fixes.insert(0, f"--tensor-parallel-size {size} (the smallest that fits)")
    if account.cache_needed <= account.budget - account.models and not fixes:
        fixes = ["a lower --max-num-seqs and --max-num-batched-tokens"]
    stage = account.skeleton.stage
    subject = f"Pipeline stage {stage.number}" if stage.neighbours else "The model"
    return (
        f"{subject} does not fit in {card}: weights take {_size(account.models)}, {cache} "
        f"{_size(account.cache_needed)}, and activations and graphs an estimated "
        f"{_size(account.activations + account.graphs)}. "
        + (_use(fixes) if fixes else f"No --tensor-parallel-size makes it fit. {MORE_STAGES}")
    )


def _shorter(account: Account, cache_bytes: int) -> list[str]:
    length = account.longest_request(cache_bytes)
    return [f"--max-model-len {length}"] * (length >= BLOCK_SIZE)


def _smallest_parallel_size(account: Account) -> int | None:
    now = account.config.parallel_config.tensor_parallel_size
    # Nothing shrinks faster than evenly, so a size that fails even then needs no building.
    shared = account.models + (0 if account.fixed_cache else account.cache_needed)
    for size in tensor_parallel_sizes(account.config):
        if size > now and shared * now // size <= account.budget:
            with suppress(ValueError, Unbuildable):
                wider = count(account.config, account.card, size)
                if wider.cache_needed <= wider.room:
                    return size
    return None


def _use(fixes: list[str]) -> str:
    return f"Use {', or '.join(fixes)}."


def _size(size: int) -> str:
    if size < GiB_bytes // 10:
        return f"{size / MiB_bytes:.2f} MiB"
    return f"{size / GiB_bytes:.2f} GiB"
