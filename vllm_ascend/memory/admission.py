"""What to tell a user whose hybrid model admits fewer requests than they asked for."""

from contextlib import suppress

from vllm.utils.mem_constants import GiB_bytes

from vllm_ascend.memory.account import Account, count
from vllm_ascend.memory.skeleton import Unbuildable
from vllm_ascend.plan.report import Limit
from vllm_ascend.refusals.parallel import tensor_parallel_sizes


def state_limit(account: Account) -> Limit | None:
    config, admitted = account.config, account.admitted()
    scheduler, drafts = config.scheduler_config, config.num_spec_tokens_for_verification
    if admitted >= (asked := scheduler.max_num_active_seqs or scheduler.max_num_seqs):
        return None
    more = {f"num_speculative_tokens {k}": account.admitted(k) for k in (7, 3, 1) if k < drafts}
    now = config.parallel_config.tensor_parallel_size
    if account.fixed_cache is None:
        for size in [size for size in tensor_parallel_sizes(config) if size > now][:1]:
            with suppress(ValueError, Unbuildable):
                wider = count(config, account.card, size)
                more[f"--tensor-parallel-size {size}"] = wider.admitted()
    fixes = [f"{fix} admits about {min(n, asked)}" for fix, n in more.items() if n > admitted]
    return Limit(
        f"Each request holds {account.state_bytes / GiB_bytes:.2f} GiB of recurrent states on a "
        f"card, so the cache admits about {admitted} of {asked} requests.",
        f"{'; '.join(fixes)}." if fixes else "A larger cache admits more.",
    )
