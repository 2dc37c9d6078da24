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
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from tools.bench import models, official, profiler
from tools.bench.manual import COUNTS, Row, Table
from tools.contract import vendor

# The layers of Qwen3-32B, Qwen3-30B-A3B and DeepSeek-V3, and the draft of each.
MODELS = {"dense": (64, "dflash"), "MoE": (48, "dflash"), "MLA": (61, "mtp")}
MODELS |= {f"{name}-W8A8": MODELS[name] for name in ("dense", "MoE")}
TURNS = 6
STEPS_IN_A_TURN = {"decode": 12, "prefill": 3}
CASE = ("model", "step", "sampling")
COUNT_TABLE = Table("counts over the wheel", (*CASE, "plugin"), COUNTS)
CPU_TABLE = Table("host CPU", CASE, {"cpu_ratio": "Ours over official"})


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
        "HF_HUB_OFFLINE": "1",
        # The official plugin leaves logs, settings and compiled code in these, and where it runs.
        "HOME": str(folder),
        "TMPDIR": str(folder),
    }
    return {
        plugin: ours if plugin == "ours" else official.install(folder / plugin, ours)
        for plugin in plugins
    }


def _measure(
    engines: dict[str, RemoteEngine], step: str, sampling: str, requests: int
) -> list[Row]:
    case = step, sampling, requests
    rows = {plugin: engine.call("counts", *case) for plugin, engine in engines.items()}
    seconds: dict[str, list[float]] = {plugin: [] for plugin in engines}
    for _ in range(TURNS):
        for plugin, engine in engines.items():
            seconds[plugin] += engine.call("cpu_seconds", *case, STEPS_IN_A_TURN[step])
    for plugin, row in rows.items():
        low, median, high = (1e3 * s for s in statistics.quantiles(seconds[plugin]))
        row.update(plugin=plugin, step=step, sampling=sampling, requests=requests)
        row.update(cpu_ms=median, cpu_ms_quartiles=[low, high])
    if len(rows) > 1:
        rows["ours"]["cpu_ratio"] = rows["ours"]["cpu_ms"] / rows["official"]["cpu_ms"]
    return list(rows.values())


def _profile(engine: RemoteEngine, case: tuple[str, str, int], length: int) -> str:
    turns = (engine.call("profile", *case, STEPS_IN_A_TURN[case[0]]) for _ in range(3 * TURNS))
    return profiler.report(sum(turns, profiler.Seconds()), length) + "\n"


def _show(row: Row) -> None:
    label = f"{row['model']:<14}{row['step']:<8}{row['sampling']:<8}{row['requests']:>4}"
    counts = "".join(f"{row[key]:>{len(title) + 2}}" for key, title in COUNTS.items())
    ratio = f"{row['cpu_ratio']:>7.2f}" if "cpu_ratio" in row else ""
    print(f"{label} {row['plugin']:<9}{counts}{row['cpu_ms']:>8.2f}{ratio}", flush=True)


def _rows(options: argparse.Namespace, folder: Path) -> Iterator[Row]:
    environments = environments_of(folder, options.plugins)
    for model in MODELS:
        if model not in options.models:
            continue
        layers, method = MODELS[model]
        arguments = models.engine_options(folder, model, method, layers, models.QWEN3_VOCABULARY)
        samplings = models.samplings_of(model, options.sampling)
        with ExitStack() as stack:
            engines = {}
            for plugin, environment in environments.items():
                log = options.output / f"{plugin}-{model}.log"
                engine = RemoteEngine(environment, log)
                engines[plugin] = engine
                stack.callback(engine.close)
                engine.call("start", plugin, arguments | {"kv_cache_memory_bytes": 8 << 30})
            for case in itertools.product(options.steps, samplings, options.requests):
                for measured in _measure(engines, *case):
                    row = {"model": model} | measured
                    _show(row)
                    yield row
                    if options.profile:
                        print(_profile(engines[row["plugin"]], case, options.profile), flush=True)


def run(options: argparse.Namespace) -> list[str]:
    """Returns the counts of ours that are worse than the manual's."""
    print(
        "Each step over the real torch_npu and an empty CANN. Times compare only within this run."
    )
    print(f"{'':<44}  {'  '.join(COUNTS.values())}  CPU ms  Ratio", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        rows = list(_rows(options, Path(folder)))
    (options.output / "official.json").write_text(json.dumps(rows, indent=1))
    print(f"\nWrote official.json, which also names each launch, to {options.output}.")
    ours = [row for row in rows if row["plugin"] == "ours"]
    if options.record:
        COUNT_TABLE.record(rows)
        CPU_TABLE.record(ours)
    return COUNT_TABLE.excesses(ours)
