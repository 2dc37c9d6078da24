"""Which settings to time, and what to advise."""

import argparse
import shlex
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from vllm.config import SpeculativeConfig

from vllm_ascend import software_chip
from vllm_ascend.attention.kinds import max_draft_tokens
from vllm_ascend.cli.check.isolation import isolated
from vllm_ascend.cli.plan.table import Facts
from vllm_ascend.cli.serve_arguments import read, take
from vllm_ascend.cli.tune import chart, choice, folders, rates, report
from vllm_ascend.cli.tune.arguments import Arguments, share
from vllm_ascend.cli.tune.bench import Bench, DidNotStart, Runs
from vllm_ascend.cli.tune.choice import OFF, Rates, Setting
from vllm_ascend.device.runtime import current_chip
from vllm_ascend.errors import sentence_of

BUDGET_FLAG = "--max-num-batched-tokens"
LOADS = (1, 8, 32, 128)
UNTRAINED_TOKENS = 4  # For a draft that does not say what it was trained for.
COPIED_TOKENS = 15  # The K of a long copy, if the model verifies that many.
SOFTWARE = "These are the software NPU's times on this CPU. They say nothing of a card."


def plan(arguments: Arguments, settings: list[Setting]) -> Iterator[Facts | str]:
    """Each setting's plan, or why it cannot be timed."""
    for setting in settings:
        try:
            given, config = read(arguments.serving(setting))
            from vllm_ascend.cli.plan.facts import facts_of  # Reading has brought up the device.

            facts = facts_of(given, config, None)
        except Exception as error:
            yield f"`vllm serve` would refuse it: {sentence_of(error)}"
            continue
        spec = config.speculative_config
        if setting.schedule and spec is not None and not spec.uses_dynamic_speculative_decoding():
            yield "vLLM drops a schedule in this deployment, so one K must serve every load."
        else:
            yield facts | {"budget": config.scheduler_config.max_num_batched_tokens}


class Search:
    def __init__(self, arguments: Arguments, bench: Bench) -> None:
        self._arguments = arguments
        self._bench = bench
        self.plans: dict[Setting, Facts | str] = {}
        self.results: dict[Setting, Runs] = {}
        self.skipped: list[str] = []

    def time(self, settings: list[Setting]) -> None:
        print(f"Planning {'; '.join(map(str, settings))}.", flush=True)
        # Planning runs in a process of its own, since asking for a card's memory takes some of it.
        plans = isolated(plan, self._arguments, settings, timeout=600)
        self.plans |= zip(settings, plans, strict=True)
        if all(isinstance(self.plans[setting], str) for setting in self.plans.keys() - {OFF}):
            raise ValueError(f"No K can be timed. At {settings[1]}, {self.plans[settings[1]]}")
        for number, setting in enumerate(settings, start=1):
            print(f"[{number}/{len(settings)}] {setting}", flush=True)
            try:
                if isinstance(self.plans[setting], str):
                    raise DidNotStart(self.plans[setting])
                self.results[setting] = self._bench.measure(setting)
            except DidNotStart as error:
                if setting == OFF:
                    raise
                self.skipped.append(f"Skipped {setting}. {error}")
                print(f"  {self.skipped[-1]}", flush=True)


def usual_tokens(spec: SpeculativeConfig, given: int | None) -> list[int]:
    draft = getattr(spec.draft_model_config, "hf_config", None)
    most = getattr(draft, "trained_tokens", None) or given or UNTRAINED_TOKENS
    if spec.method == "mtp" and spec.num_mtp_modules() > 1:
        most = spec.num_mtp_modules()
    return [most >> halvings for halvings in range(most.bit_length())]


def lookups(ranked: Rates, max_tokens: int | None = None) -> list[Setting]:
    """Lookup beside the best K, and beside that many drafted tokens with room for a long copy."""
    best = choice.choose({setting: ranked[setting] for setting in ranked.keys() - {OFF}}).tokens
    settings = [Setting(lookup=True, tokens=best)]
    copied_tokens = min(COPIED_TOKENS, max_tokens or COPIED_TOKENS)
    if best < copied_tokens:
        settings.append(Setting(lookup=True, tokens=copied_tokens, drafted=best))
    return settings


def run(options: argparse.Namespace, argv: list[str]) -> None:
    arguments = share(argv)
    _, config = read(arguments.serving(Setting(tokens=1)))
    spec = config.speculative_config
    assert spec is not None and spec.method is not None
    max_num_seqs = config.scheduler_config.max_num_seqs
    dp_size = config.parallel_config.data_parallel_size
    usual_loads = [min(batch, max_num_seqs) * dp_size for batch in (*LOADS, max_num_seqs)]
    loads = sorted(set(options.concurrency or usual_loads))

    folder = folders.choose(arguments, options.output, options.reuse)
    bench = Bench(arguments, folder, loads, options.repeats)
    print(f"Saving results in {folder}. The same command resumes an interrupted run.")
    for other in folders.under_other_conditions(folder):
        print(
            f"Other versions or variables gave the results in {other}. --reuse {other} opens them."
        )

    search = Search(arguments, bench)
    tokens = options.draft_tokens or usual_tokens(spec, arguments.given_tokens)
    fixed = [Setting(tokens=k) for k in sorted(set(tokens))]
    search.time([OFF, *fixed])
    if len(search.results) < 2:
        raise RuntimeError("No server with speculation started, so there is nothing to compare.")

    ranked = rates.ranked(search.results)
    further = []
    # vLLM takes confidences from DSpark's head, or from any other draft model's logits.
    if "ngram" not in spec.method:
        further.append(replace(max(search.results), adaptive=True))
        further += lookups(ranked, max_draft_tokens(config.model_config))
    # A schedule still runs the draft for its largest K, so fixed Ks only suggest its rates.
    if schedule := choice.schedule(ranked, max_num_seqs, dp_size):
        further.append(schedule)
    if further:
        search.time(further)
    if (
        schedule
        and schedule in search.results
        and choice.choose(rates.ranked(search.results)).lookup
    ):
        search.time([replace(schedule, lookup=True)])
    print(f"[again] {OFF}", flush=True)
    _advise(search, bench.measure_baseline_again(), arguments, folder)


def _advise(search: Search, baseline_again: Runs, arguments: Arguments, folder: Path) -> None:
    """Draws the chart, and prints the results and the command to serve with."""
    ranked = rates.ranked(search.results)
    chosen = choice.choose(ranked)
    facts = search.plans[chosen]
    assert not isinstance(facts, str)  # A setting that was refused has no results.

    machine = SOFTWARE if software_chip() else current_chip().name
    picture = folder / "chart.svg"
    picture.write_text(chart.draw(rates.throughput(search.results), chosen, machine))

    notes = list(search.skipped)
    if software_chip():
        notes.append(SOFTWARE)
    if not arguments.client.dataset_name:
        notes.append(
            "The prompts were eight built-in ones, with nothing to copy. Give your own with "
            "--dataset-name."
        )
    if chosen.lookup and arguments.client.ignore_eos:
        notes.append("A model repeats itself past its end, so --ignore-eos flatters lookup.")
    if missed := report.missed_limit(search.results):
        notes.append(missed)
    notes += [f"{limit['binds']} {limit['remedy']}".strip() for limit in facts["limits"]]

    _, flags = take(arguments.serving(chosen), [BUDGET_FLAG])
    command = ["vllm", "serve", *flags, BUDGET_FLAG, str(facts["budget"])]
    print("", report.table(search.results, baseline_again), f"Chart: {picture}", *notes, sep="\n")
    print(*report.verdict(ranked, chosen), sep="\n")
    if drift := report.drift(search.results[OFF], baseline_again):
        print(drift)
    print("", shlex.join(command), sep="\n")
