"""Both plugins over the real torch_npu wheel. Their engines take turns, to meet the same load."""

import argparse
import itertools
import json
import multiprocessing
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from tools.bench import models, official, profiler
from tools.bench.manual import COUNTS, Row, Table
from tools.bench.workload import BATCHES
from tools.contract import vendor

# The layers of Qwen3-32B, Qwen3-30B-A3B and DeepSeek-V3, and the draft of each. What experts and
# quantisation add lies inside graphs, so one model stands for both.
MODELS = {
    "dense": (64, "dflash"),
    "MLA": (61, "mtp"),
    "MoE-W4A8": (48, "dflash"),
}
STARTS_AT_ONCE = 2
TURNS = 6
STEPS_IN_A_TURN = {"decode": 12, "join": 4, "prefill": 4}
COMPARED = ("launches", "blocking_reads", "layer_operators")
TABLE = Table(
    "against the official plugin",
    labels=("model", "step", "sampling"),
    remarks={
        "default_cpu_ratio": "Host CPU over its default's",
        "cpu_ratio": "Over its best mode's",
        "official_mode": "That mode",
    }
    | {f"official_{key}": f"Its {COUNTS[key].lower()}" for key in COMPARED},
    columns={key: f"Our {COUNTS[key].lower()}" for key in COMPARED},
)
Case = tuple[str, str, int]  # The step, the sampling and the number of requests.


def samplings_of(model: str, wanted: list[str]) -> list[str]:
    """Sampling costs the same after any model, so only the first is measured with each."""
    return [name for name in wanted if name == "greedy" or model == "dense"]


class RemoteEngine:
    """Calls the methods of a WheelEngine."""

    def __init__(self, environment: dict[str, str], log: Path) -> None:
        self._log = log
        self._pipe, theirs = multiprocessing.Pipe()
        command = [sys.executable, "-m", "tools.bench.wheel_engine", str(theirs.fileno())]
        with theirs, log.open("w") as file:
            self._process = subprocess.Popen(
                command,
                cwd=environment["HOME"],
                env=environment,
                stdout=file,
                stderr=file,
                pass_fds=[theirs.fileno()],
            )

    def call(self, method: str, *arguments: Any) -> Any:
        self._pipe.send((method, arguments))
        try:
            return self._pipe.recv()
        except (EOFError, ConnectionError):
            tail = "\n".join(self._log.read_text().splitlines()[-30:])
            raise RuntimeError(f"An engine failed. {self._log} ends:\n{tail}") from None

    def close(self) -> None:
        self._process.kill()
        self._process.wait()


def environments_of(folder: Path, plugins: list[str]) -> dict[str, dict[str, str]]:
    vendor.prepare()
    ours = vendor.environment("a2") | {
        "CONTRACT_BLANK": "1",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_ASCEND_DRIVER_VERSION": "25.5.1",  # Older drivers get fewer graphs.
        "HF_HUB_OFFLINE": "1",
        # The official plugin leaves logs, settings and compiled code in these, and where it runs.
        "HOME": str(folder),
        "TMPDIR": str(folder),
    }
    return {
        plugin: ours if plugin == "ours" else official.install(folder / plugin, ours)
        for plugin in plugins
    }


def measure(engines: dict[str, RemoteEngine], case: Case) -> dict[str, Row]:
    results = {side: engine.call("counts", *case) for side, engine in engines.items()}
    seconds: dict[str, list[float]] = {side: [] for side in engines}
    step, _, requests = case
    for _ in range(TURNS if requests < max(BATCHES) else TURNS // 2):  # Long steps vary less.
        for side, engine in engines.items():
            seconds[side] += engine.call("cpu_seconds", *case, STEPS_IN_A_TURN[step])
    for side, result in results.items():
        low, median, high = (1e3 * s for s in statistics.quantiles(seconds[side]))
        result.update(cpu_ms=median, cpu_ms_quartiles=[low, high])
    return results


def against_its_best(results: dict[str, Row]) -> Row:
    """Our figures, and for each the official plugin's lowest in any of its modes."""
    row = dict(results.get("ours", {}))
    modes = {side: result for side, result in results.items() if side != "ours"}
    if row and modes:
        best = min(modes, key=lambda mode: modes[mode]["cpu_ms"])
        row.update(official_mode=best, cpu_ratio=row["cpu_ms"] / modes[best]["cpu_ms"])
        if "default" in modes:
            row.update(default_cpu_ratio=row["cpu_ms"] / modes["default"]["cpu_ms"])
        for key in COMPARED:
            row[f"official_{key}"] = min(result[key] for result in modes.values())
    return row | {"official": modes}


def _profile(engine: RemoteEngine, case: Case, length: int) -> str:
    turns = (engine.call("profile", *case, STEPS_IN_A_TURN[case[0]]) for _ in range(3 * TURNS))
    return profiler.report(sum(turns, profiler.Seconds()), length) + "\n"


def _show(model: str, case: Case, side: str, result: Row, ours: Row | None) -> None:
    step, sampling, requests = case
    label = f"{model:<14}{step:<8}{sampling:<8}{requests:>4} {side:<9}"
    counts = "".join(f"{result[key]:>{len(title) + 2}}" for key, title in COUNTS.items())
    ratio = f"{ours['cpu_ms'] / result['cpu_ms']:>14.2f}" if ours and side != "ours" else ""
    print(f"{label}{counts}{result['cpu_ms']:>8.2f}{ratio}", flush=True)


def _rows_of(
    model: str, options: argparse.Namespace, folder: Path, sides: dict[str, dict[str, str]]
) -> Iterator[Row]:
    """`sides` has the environment of our engine, and of one for each official mode."""
    layers, method = MODELS[model]
    arguments = models.engine_options(folder, model, method, layers, models.QWEN3_VOCABULARY)
    arguments.update(kv_cache_memory_bytes=8 << 30)
    samplings = samplings_of(model, options.sampling)
    with ExitStack() as stack:
        engines = {}
        for side, environment in sides.items():
            engines[side] = RemoteEngine(environment, options.output / f"{side}-{model}.log")
            stack.callback(engines[side].close)
        with ThreadPoolExecutor(STARTS_AT_ONCE) as pool:
            list(pool.map(lambda side: engines[side].call("start", side, arguments), engines))
        for case in itertools.product(options.steps, samplings, options.requests):
            results = measure(engines, case)
            for side, result in results.items():
                _show(model, case, side, result, results.get("ours"))
                if options.profile:
                    print(_profile(engines[side], case, options.profile), flush=True)
            step, sampling, requests = case
            labels = dict(model=model, step=step, sampling=sampling, requests=requests)
            yield labels | against_its_best(results)


def run(options: argparse.Namespace) -> list[str]:
    """Returns the counts of ours that are worse than the manual's."""
    print(
        "Each step over the real torch_npu and an empty CANN. Times compare only within this run."
    )
    print(f"{'':<44}  {'  '.join(COUNTS.values())}  CPU ms  Ours over it", flush=True)
    rows: list[Row] = []
    with tempfile.TemporaryDirectory() as folder:
        sides = environments_of(Path(folder), options.plugins)
        if theirs := sides.pop("official", None):
            sides |= dict.fromkeys(options.modes, theirs)
        for model in MODELS:
            if model not in options.models or not samplings_of(model, options.sampling):
                continue
            # A model takes minutes, so its results are saved before the next can fail.
            rows += _rows_of(model, options, Path(folder), sides)
            (options.output / "official.json").write_text(json.dumps(rows, indent=1))
            if options.record:
                TABLE.record(rows)
    print(f"\nWrote official.json, which also names each launch, to {options.output}.")
    return TABLE.excesses(rows) if "ours" in options.plugins else []
