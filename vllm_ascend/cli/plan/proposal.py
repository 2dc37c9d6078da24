"""The command nearest to the user's that fits. Each one is read and counted as `plan` would."""

import copy
import json
import shlex
from argparse import Namespace
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, replace

from vllm.config import CacheConfig, EPLBConfig
from vllm.utils.math_utils import cdiv, round_down
from vllm.utils.system_utils import set_env_var

from vllm_ascend.cli.plan.table import Facts
from vllm_ascend.cli.serve_arguments import Changes, edited, read
from vllm_ascend.deployment.memory import estimates, layouts
from vllm_ascend.deployment.memory.account import Account, count_memory
from vllm_ascend.deployment.memory.layouts import Layout
from vllm_ascend.deployment.memory.skeleton import Unbuildable
from vllm_ascend.deployment.plan.model import least_default_budget
from vllm_ascend.device.runtime import current_chip, given_hccl_buffer_mib

BUDGET = "--max-num-batched-tokens"
BUFFER = "HCCL_BUFFSIZE"
FEW_SEQUENCES = 32
SHORTEST_DEFAULT_LEN = 8192
# Each trial builds the model again, which takes up to a few seconds.
MOST_TRIALS = 24
MOST_LAYOUTS = 3  # For each number of cards.


@dataclass(frozen=True)
class Trial:
    changes: Changes
    account: Account

    @property
    def spare(self) -> int:
        return self.account.room - self.account.cache_needed


def proposal(argv: list[str], arguments: Namespace, account: Account) -> Facts | None:
    """`account` is that of the command as given, which does not fit."""
    if given_hccl_buffer_mib() is not None:
        # The official tutorials set it, and may give MC2 more than its decodes need.
        with set_env_var(BUFFER, ""):
            unset = count_memory(account.config, account.card)
            if unset.room > account.room:
                if found := _nearest(argv, arguments, unset):
                    found["command"] = f"env -u {BUFFER} {found['command']}"
                    found["changes"] = {BUFFER: None} | found["changes"]
                return found
    return _nearest(argv, arguments, account)


def _nearest(argv: list[str], arguments: Namespace, account: Account) -> Facts | None:
    found = next((t for t in _Search(argv, arguments, account).trials() if t.account.fits), None)
    if found is None:
        return None
    cards = Layout.of(found.account.config).cards
    return {
        "command": shlex.join(["vllm", "serve", *edited(argv, arguments, found.changes)]),
        "changes": found.changes,
        "given_cards": Layout.of(account.config).cards,
        "cards": cards,
        "nodes": cdiv(cards, current_chip().cards_in_a_node),
        "full_length_requests": found.account.cache().requests,
    }


class _Search:
    def __init__(self, argv: list[str], arguments: Namespace, account: Account) -> None:
        self._argv = argv
        self._arguments = arguments
        self._given = Trial({}, account)
        self._config = account.config
        self._refuses_stages = False
        self._num_trials = 0

    def trials(self) -> Iterator[Trial]:
        """In the order of what they cost the user."""
        base = self._given
        if base.account.fixed_cache:
            unsized: Changes = {"--kv-cache-memory-bytes": None, "--num-gpu-blocks-override": None}
            base = self._try(base, self._only_given(unsized)) or base
            if base.account.fixed_cache:
                return
        yield base

        base = self._with_least_budget(base)
        yield self._with_budget_restored(base)
        given_cards = Layout.of(self._config).cards
        for cards in layouts.numbers_of_cards(self._config):
            tried = [base] if cards == given_cards else []
            for trial in self._in_layouts(base, layouts.layouts_on(cards, base.account)):
                yield self._with_budget_restored(trial)
                tried.append(trial)
            if tried:
                yield from self._serving_less(max(tried, key=lambda trial: trial.spare))
            if self._num_trials >= MOST_TRIALS:
                return

    def _try(self, start: Trial, more_changes: Changes) -> Trial | None:
        """None if `vllm serve` would refuse it for any other cause than its size."""
        changes = start.changes | more_changes
        self._num_trials += 1
        try:
            _, config = read(edited(self._argv, self._arguments, changes))
            return Trial(changes, count_memory(config, start.account.card))
        except (ValueError, NotImplementedError, Unbuildable):
            return None

    def _only_given(self, changes: Changes) -> Changes:
        """Those that change what the user's command has."""
        return {
            flag: value
            for flag, value in changes.items()
            if getattr(self._arguments, flag.removeprefix("--").replace("-", "_")) != value
        }

    def _with_least_budget(self, start: Trial) -> Trial:
        scheduler = self._config.scheduler_config
        draft_tokens = self._config.uniform_decode_query_len - 1
        least = least_default_budget(scheduler.max_num_seqs, draft_tokens)
        if least >= scheduler.max_num_batched_tokens:
            return start
        changes: Changes = {BUDGET: least}
        if (self._arguments.max_num_scheduled_tokens or 0) > least:
            changes["--max-num-scheduled-tokens"] = None
        return self._try(start, changes) or start

    def _with_budget_restored(self, trial: Trial) -> Trial:
        """The user's budget if it fits, or else the largest half, quarter and so on of it that
        leaves the cache half of the room to spare."""
        if BUDGET not in trial.changes or not trial.account.fits:
            return trial
        budget = self._config.scheduler_config.max_num_batched_tokens
        if _cost_of_budget(trial.account, budget) <= trial.spare:
            changes = {flag: value for flag, value in trial.changes.items() if flag != BUDGET}
            restored = self._try(replace(trial, changes=changes), {}) if changes else None
            if restored and restored.account.fits:
                return restored
        while (
            budget := budget // 2
        ) > trial.account.config.scheduler_config.max_num_batched_tokens:
            if _cost_of_budget(trial.account, budget) <= trial.spare // 2:
                larger = self._try(trial, {BUDGET: budget})
                return larger if larger and larger.account.fits else trial
        return trial

    def _in_layouts(self, base: Trial, candidates: Iterable[Layout]) -> Iterator[Trial]:
        last_trial = self._num_trials + MOST_LAYOUTS
        for layout in candidates:
            if self._num_trials >= last_trial:
                return
            if layout.pp_size > 1 and self._refuses_stages:
                continue
            changes = self._flags_of(layout) if layouts.may_fit(base.account, layout) else None
            if changes is None:
                continue
            if trial := self._try(base, changes):
                yield trial
            elif layout.pp_size > 1:
                self._refuses_stages = True  # As some models and drafts do.

    def _flags_of(self, layout: Layout) -> Changes | None:
        """None if the user's way of starting the nodes cannot give this layout."""
        arguments = self._arguments
        given = Layout.of(self._config)
        changes: Changes = {
            "--tensor-parallel-size": layout.tp_size,
            "--pipeline-parallel-size": layout.pp_size,
            "--data-parallel-size": layout.dp_size,
            "--decode-context-parallel-size": layout.dcp_size,
            "--enable-expert-parallel": self._config.model_config.is_moe,
        }
        # A rank's own command is one of many, and their number would change.
        if arguments.data_parallel_rank is not None and layout.replica_cards != given.replica_cards:
            return None
        # A node keeps its cards, and so gets fewer replicas if they grow.
        for flag, replicas in {
            "--data-parallel-size-local": arguments.data_parallel_size_local,
            "--data-parallel-start-rank": arguments.data_parallel_start_rank,
        }.items():
            if replicas:
                changes[flag], rest = divmod(replicas * given.replica_cards, layout.replica_cards)
                if rest:
                    return None
        if arguments.nnodes > 1:
            changes["--nnodes"], rest = divmod(arguments.nnodes * layout.cards, given.cards)
            if rest:
                return None
        return self._only_given(changes) | self._redundant_experts_for(layout)

    def _redundant_experts_for(self, layout: Layout) -> Changes:
        """Every rank must get as many."""
        eplb_config = self._config.parallel_config.eplb_config
        missing = -eplb_config.num_redundant_experts % (layout.tp_size * layout.dp_size)
        if not missing or not self._arguments.enable_eplb:
            return {}
        defaults = asdict(EPLBConfig(policy="default", communicator="torch_gloo"))
        settings = {k: v for k, v in asdict(eplb_config).items() if v != defaults[k]}
        settings["num_redundant_experts"] += missing
        return {"--eplb-config": json.dumps(settings)}

    def _serving_less(self, start: Trial) -> Iterator[Trial]:
        """With vLLM's share of the card, and then with shorter requests, or fewer and shorter."""
        account = start.account
        share = CacheConfig.DEFAULT_GPU_MEMORY_UTILIZATION
        if account.models >= max(account.budget, share * account.card):
            return
        if account.config.cache_config.resolved_gpu_memory_utilization < share:
            start = self._try(start, {"--gpu-memory-utilization": share}) or start
            yield start
        yield from self._shortened(start)
        if account.config.scheduler_config.max_num_seqs > FEW_SEQUENCES:
            fewer = self._try(start, {"--max-num-seqs": FEW_SEQUENCES})
            if fewer is not None:
                yield fewer
                yield from self._shortened(fewer)

    def _shortened(self, start: Trial) -> Iterator[Trial]:
        """A length that the user chose is at most halved."""
        shortest = SHORTEST_DEFAULT_LEN
        if (self._arguments.max_model_len or 0) > 0:
            shortest = self._arguments.max_model_len // 2
        # The room is an estimate, so a tenth of it stays spare.
        length = round_down(start.account.longest_request(start.account.room * 9 // 10), 1024)
        if length >= max(shortest, 1) and (trial := self._try(start, {"--max-model-len": length})):
            yield trial


def _cost_of_budget(account: Account, budget: int) -> int:
    """What the activations would grow by, without building the model again."""
    config = copy.copy(account.config)
    config.scheduler_config = copy.copy(config.scheduler_config)
    config.scheduler_config.max_num_batched_tokens = budget
    now = estimates.activations(account.config, account.skeleton)
    return estimates.activations(config, account.skeleton) - now
