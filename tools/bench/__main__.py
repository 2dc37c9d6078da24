"""Usage: make bench [ARGS='...']"""

import argparse
import json
import os
import sys
from pathlib import Path

import vllm_ascend
from tools.bench import comparison, context, counts, models, workload
from vllm_ascend.cli import demo

SELECTIONS = {
    "models": list(models.TARGETS),
    "sampling": list(workload.SAMPLING),
    "steps": list(comparison.STEPS_IN_A_TURN),
    "plugins": ["ours", "official"],
}
# The options that each mode reads, besides --output.
READS = {
    "software": {"requests", "models", "sampling", "record"},
    "official": {"official", "requests", *SELECTIONS, "profile", "record"},
    "serve": {"serve", "requests", "model", "speculative_config"},
    "context": {"context", "models"},
    "demo": {"demo"},
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m tools.bench",
        description="Counts a step's costs on the software NPU, or times serving on a card. "
        "When serving, other arguments go to `vllm serve`.",
        allow_abbrev=False,
    )
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--official", action="store_true", help="compare with the official plugin")
    mode.add_argument("--context", action="store_true", help="compare two lengths of context")
    mode.add_argument("--serve", action="store_true", help="time serving even without a card")
    mode.add_argument("--demo", action="store_true", help="measure the demo's drafts instead")
    parser.add_argument("--output", type=Path, default=Path("build/bench"))
    parser.add_argument("--requests", type=int, nargs="+", default=list(workload.BATCHES))
    for name, choices in SELECTIONS.items():
        parser.add_argument(f"--{name}", nargs="+", choices=choices, default=choices)
    parser.add_argument(
        "--profile", type=int, metavar="N", help="with --official, each row's N costliest functions"
    )
    parser.add_argument(
        "--record", action="store_true", help="rewrite docs/performance.md's tables"
    )
    parser.add_argument("--model", default=demo.MODEL, help="what to serve")
    parser.add_argument("--speculative-config", default=json.dumps(demo.speculation("dflash")))
    return parser


def main() -> int:
    parser = _parser()
    options, serve_arguments = parser.parse_known_args()
    os.environ.update(demo.LOCAL)
    if not vllm_ascend.register_platform():
        os.environ["VLLM_ASCEND_SIM"] = "a2"
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ.setdefault("PYTHONWARNINGS", "ignore::FutureWarning")

    usual = "software" if vllm_ascend.software_chip() else "serve"
    mode = next((name for name in READS if getattr(options, name, False)), usual)
    given = {name for name, value in vars(options).items() if value != parser.get_default(name)}
    stray = [f"--{name.replace('_', '-')}" for name in sorted(given - READS[mode] - {"output"})]
    if stray := stray + (serve_arguments if mode != "serve" else []):
        parser.error(f"this mode takes no {' '.join(stray)}; see --official and --serve")
    if options.record and given & {"requests", "plugins"}:
        parser.error("--record needs whole lines, so leave out --requests and --plugins")
    if mode != "serve" and not set(options.requests) <= set(workload.BATCHES):
        parser.error(f"the counts are for --requests among {workload.BATCHES}")
    options.output.mkdir(parents=True, exist_ok=True)
    if mode != "serve":
        os.environ.update(VLLM_LOGGING_LEVEL="ERROR", TQDM_DISABLE="1")

    if mode == "demo":
        from tools.bench import demo as demo_figures

        demo_figures.run()
    elif mode == "context":
        context.run(options)
    elif mode == "serve":
        from tools.bench import serving

        speculation, batches = options.speculative_config, options.requests
        serving.run(options.output, options.model, speculation, batches, serve_arguments)
        if vllm_ascend.software_chip():
            print("These times are the software NPU's on this CPU. They say nothing of a card.")
    elif excesses := (comparison if mode == "official" else counts).run(options):
        print("\n".join(f"FAIL {excess}" for excess in excesses))
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
