"""Usage: make bench [ARGS='...']"""

import argparse
import os
import sys
from pathlib import Path

import vllm_ascend
from tools.bench import (
    cache_tokens,
    comparison,
    connector,
    context,
    counts,
    experts,
    models,
    official,
    workload,
)
from vllm_ascend.cli import demo

SELECTIONS = {
    "models": list(models.TARGETS),
    "sampling": list(workload.SAMPLING),
    "steps": list(comparison.STEPS_IN_A_TURN),
    "plugins": ["ours", "official"],
    "modes": list(official.MODES),
}
# The options that each mode reads, besides --output.
READS = {
    "software": {"requests", "models", "sampling", "record"},
    "official": {"official", "requests", *SELECTIONS, "profile", "record"},
    "context": {"context", "models"},
    "connector": {"connector", "models"},
    "demo": {"demo"},
    "lookup": {"lookup"},
    "cache": {"cache"},
    "conversion": {"conversion"},
    "experts": {"experts", "models", "plugins"},
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m tools.bench",
        description="Counts a step's costs on the software NPU. `vllm-ascend tune` times serving.",
        allow_abbrev=False,
    )
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--official", action="store_true", help="compare with the official plugin")
    mode.add_argument("--context", action="store_true", help="compare two lengths of context")
    mode.add_argument("--cache", action="store_true", help="count the tokens in an int8 cache")
    mode.add_argument("--connector", action="store_true", help="time a step beside Mooncake")
    mode.add_argument("--demo", action="store_true", help="measure the demo's drafts instead")
    mode.add_argument("--conversion", action="store_true", help="load FP8 and FP4 on one rank")
    mode.add_argument("--experts", action="store_true", help="count both plugins' MC2 layers")
    mode.add_argument(
        "--lookup",
        nargs="?",
        const="measured",
        choices=("measured", "tuning"),
        help="count the tokens in a step with and without lookup, on a set of prompts",
    )
    parser.add_argument("--output", type=Path, default=Path("build/bench"))
    parser.add_argument("--requests", type=int, nargs="+", default=list(workload.BATCHES))
    for name, choices in SELECTIONS.items():
        parser.add_argument(f"--{name}", nargs="+", choices=choices, default=choices)
    parser.add_argument(
        "--profile", type=int, metavar="N", help="with --official, each row's N costliest functions"
    )
    parser.add_argument(
        "--record", action="store_true", help="write the selected rows to docs/performance.md"
    )
    return parser


def main() -> int:
    parser = _parser()
    options = parser.parse_args()
    os.environ.update(demo.LOCAL)
    if not vllm_ascend.register_platform():
        os.environ["VLLM_ASCEND_SIM"] = "a2"
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ.setdefault("PYTHONWARNINGS", "ignore::FutureWarning")

    mode = next((name for name in READS if getattr(options, name, False)), "software")
    if mode == "software" and not vllm_ascend.software_chip():
        parser.error("set VLLM_ASCEND_SIM=a2 for the counts, or time a card with vllm-ascend tune")
    given = {name for name, value in vars(options).items() if value != parser.get_default(name)}
    stray = [f"--{name.replace('_', '-')}" for name in sorted(given - READS[mode] - {"output"})]
    if stray:
        parser.error(f"this mode takes no {' '.join(stray)}; see --official")
    if options.record and given & {"plugins", "modes"}:
        parser.error("--record needs every engine, so leave out --plugins and --modes")
    if mode == "official" and not set(options.models) & set(comparison.MODELS):
        parser.error(f"--official compares these --models: {', '.join(comparison.MODELS)}")
    if not set(options.requests) <= set(workload.BATCHES):
        parser.error(f"the counts are for --requests among {workload.BATCHES}")
    options.output.mkdir(parents=True, exist_ok=True)
    os.environ.update(VLLM_LOGGING_LEVEL="ERROR", TQDM_DISABLE="1")

    if mode == "demo":
        from tools.bench import demo as demo_figures

        demo_figures.run()
        return 0
    if mode == "conversion":
        from tools.bench import conversion

        conversion.run(options)
        return 0
    if mode == "lookup":
        from tools.bench import lookup

        lookup.run(options.lookup)
        return 0
    if mode == "context":
        context.run(options)
        return 0
    judged = {
        "official": comparison,
        "cache": cache_tokens,
        "connector": connector,
        "experts": experts,
    }
    benchmark = judged.get(mode, counts)
    excesses = benchmark.run(options)
    for excess in excesses:
        print(f"FAIL {excess}")
    return 1 if excesses else 0


if __name__ == "__main__":
    sys.exit(main())
