"""Compile every kernel that the plugin can launch, for A2 and A3, and print one table."""

import argparse
import re
import sys
from pathlib import Path

from tools.kernel_check import toolchain


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.kernel_check", description=__doc__)
    parser.add_argument(
        "--trace",
        type=Path,
        default=toolchain.BUILD / "trace",
        help="the folder that VLLM_ASCEND_SIM_TRACE named during the tests (default: build/trace)",
    )
    parser.add_argument(
        "--stock", action="store_true", help="check vLLM's kernels without our replacements"
    )
    parser.add_argument(
        "--catalogue-only", action="store_true", help="do not hold the catalogue against a trace"
    )
    parser.add_argument("--only", default="", help="check the kernels whose names match a pattern")
    options = parser.parse_args()

    toolchain.activate()
    from tools.kernel_check.launches import read_trace

    trace = options.trace
    if options.stock or options.catalogue_only or options.only:
        trace = None
    if trace and not any(read_trace(trace)):
        sys.exit(
            f"Coverage cannot be checked: no test has recorded a launch in {trace}. "
            "Run `make test` first, or pass --catalogue-only."
        )
    from tools.kernel_check import catalogue, check
    from vllm_ascend.kernels.runner import overrides

    if not options.stock:
        overrides.register()
    launches = [each for each in catalogue.launches() if re.search(options.only, each.name)]
    if not launches:
        sys.exit(f"No kernel's name matches {options.only!r}.")
    rows = check.check(launches, trace)
    print(check.table(rows))
    failed = sum(bool(row.failures) for row in rows.values())
    variants = sum(row.variants for row in rows.values())
    print(f"\n{len(rows)} kernels, {variants} variants, {failed} failed.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
