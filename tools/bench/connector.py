"""A decode step's host CPU with Mooncake's connector over that without, on the real wheel."""

import argparse
import tempfile
from contextlib import ExitStack
from pathlib import Path

from tools.bench import comparison, models

CASE = ("decode", "greedy", 32)
ROUNDS = 3
MOST_RATIO = 1.1
# It has a decode server's step, and takes requests without a prefill server.
CONNECTOR = {"kv_connector": "MooncakeConnector", "kv_role": "kv_both"}


def _excesses_of(model: str, folder: Path, environment: dict[str, str], logs: Path) -> list[str]:
    layers, method = comparison.MODELS[model]
    arguments = models.engine_options(folder, model, method, layers, models.QWEN3_VOCABULARY)
    arguments.update(kv_cache_memory_bytes=8 << 30, max_num_seqs=CASE[-1])
    sides = {"without": arguments, "with": arguments | {"kv_transfer_config": CONNECTOR}}
    with ExitStack() as stack:
        engines = {}
        for side, options in sides.items():
            engines[side] = comparison.RemoteEngine(environment, logs / f"{side}-{model}.log")
            stack.callback(engines[side].close)
            engines[side].call("start", "ours", options)
        rounds = [comparison.measure(engines, CASE) for _ in range(ROUNDS)]
    ratios = sorted(each["with"]["cpu_ms"] / each["without"]["cpu_ms"] for each in rounds)
    print(f"{model}: host CPU with the connector over without", *(f"{r:.3f}" for r in ratios))
    excesses = []
    if ratios[ROUNDS // 2] > MOST_RATIO:
        excesses.append(f"{model}: the connector takes over {MOST_RATIO} times the host CPU")
    for count in ("launches", "blocking_reads"):
        counts = {side: result[count] for side, result in rounds[0].items()}
        print(f"{model}: {count} {counts}", flush=True)
        if counts["with"] > counts["without"]:
            excesses.append(f"{model}: the connector adds {count}")
    return excesses


def run(options: argparse.Namespace) -> list[str]:
    excesses = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        environment = comparison.environments_of(folder, ["ours"])["ours"]
        for model in ("dense", "MLA"):
            if model in options.models:
                excesses += _excesses_of(model, folder, environment, options.output)
    return excesses
