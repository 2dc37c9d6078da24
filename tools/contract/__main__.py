"""`make contract`. Each judge runs in a process that has the real wheel loaded."""

import argparse
import subprocess
import sys
from pathlib import Path

from tools.contract import vendor

# The launcher and each engine need a process to themselves. The engines cover both chips.
PROCESSES = [
    ("a2", ["names", "schemas", "calls", "aten", "graph", "self-test", "profiler"]),
    ("a2", ["launcher"]),
    ("a2", ["dflash-engine"]),
    ("a3", ["dspark-engine"]),
    ("a2", ["int8-dynamic"]),
    ("a3", ["int8-static"]),
    ("a2", ["int8-experts"]),
]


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
    failed = False
    for chip, parts in PROCESSES:
        if chosen := [part for part in parts if part in options.only]:
            command = [sys.executable, "-m", "tools.contract.judge", options.trace, *chosen]
            # The wheel warns of much that an empty CANN lacks, which matters only after a failure.
            ran = subprocess.run(command, env=vendor.environment(chip), stderr=subprocess.PIPE)
            if ran.returncode:
                print(ran.stderr.decode(errors="replace"), file=sys.stderr)
                print(f"The contract is broken: status {ran.returncode} from {', '.join(chosen)}.")
                failed = True
    return int(failed)


sys.exit(main())
