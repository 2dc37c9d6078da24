"""`make contract`. Each judge runs in a process that has the real wheel loaded."""

import argparse
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tools.contract import triton_host, vendor

# The launcher and each engine need a process to themselves. The engines cover both chips.
PROCESSES = [
    ("a2", ["names", "schemas", "calls", "aten", "graph", "self-test", "profiler", "transfer"]),
    ("a2", ["launcher"]),
    ("a2", ["dflash-engine"]),
    ("a3", ["dspark-engine"]),
    ("a2", ["int8-dynamic"]),
    ("a3", ["int8-static"]),
    ("a2", ["int8-experts"]),
    ("a3", ["int4-experts"]),
]
PARALLEL = 2


def judge(chip: str, parts: list[str], trace: Path) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        [sys.executable, "-m", "tools.contract.judge", str(trace), *parts],
        env=triton_host.environment(chip),
        capture_output=True,
        errors="replace",
    )


def report(ran: subprocess.CompletedProcess[str]) -> bool:
    print(ran.stdout, end="", flush=True)
    # The wheel warns of much that an empty CANN lacks, which matters only after a failure.
    if ran.returncode:
        print(ran.stderr, file=sys.stderr)
        print(f"The contract is broken: status {ran.returncode} from {' '.join(ran.args[1:])}.")
    return ran.returncode == 0


def main() -> int:
    everything = [part for _, parts in PROCESSES for part in parts]
    parser = argparse.ArgumentParser(prog="python -m tools.contract", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=everything, default=everything)
    parser.add_argument("--trace", type=Path, default=vendor.BUILD / "trace")
    options = parser.parse_args()
    for part in {"calls", "aten"} & set(options.only):
        if not any(options.trace.glob(f"{part}-*.jsonl")):
            parser.error(f"{options.trace} holds no trace of {part}. `make test` records one.")

    vendor.prepare()
    triton_host.prepare()
    with ThreadPoolExecutor(PARALLEL) as pool:
        runs = []
        for chip, parts in PROCESSES:
            chosen = [part for part in parts if part in options.only]
            if chosen:
                runs.append(pool.submit(judge, chip, chosen, options.trace))
        passed = [report(run.result()) for run in runs]
    return 0 if all(passed) else 1


sys.exit(main())
