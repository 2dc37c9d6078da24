"""Usage: make bench [ARGS='...']"""

import argparse
import json
import os
from pathlib import Path

import vllm_ascend
from vllm_ascend.cli import demo


def main() -> None:
    parser = argparse.ArgumentParser(
        description="Counts a step's costs on the software NPU, or times serving on a card. "
        "Other arguments go to `vllm serve`.",
        allow_abbrev=False,
    )
    parser.add_argument("--output", type=Path, default=Path("build/bench"))
    parser.add_argument("--serve", action="store_true", help="time serving even without a card")
    parser.add_argument("--demo", action="store_true", help="measure the demo's drafts instead")
    parser.add_argument("--model", default=demo.MODEL)
    parser.add_argument("--speculative-config", default=json.dumps(demo.speculation("dflash")))
    parser.add_argument("--requests", type=int, nargs="+", default=[1, 8, 32, 256])
    options, serve_arguments = parser.parse_known_args()
    options.output.mkdir(parents=True, exist_ok=True)
    os.environ.update(demo.LOCAL)
    if not vllm_ascend.register_platform():
        os.environ["VLLM_ASCEND_SIM"] = "a2"
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ.setdefault("PYTHONWARNINGS", "ignore::FutureWarning")

    if options.demo:
        from tools.bench import demo as demo_figures

        demo_figures.run()
    elif options.serve or not vllm_ascend.software_chip():
        from tools.bench import serving

        speculation, batches = options.speculative_config, options.requests
        serving.run(options.output, options.model, speculation, batches, serve_arguments)
        if vllm_ascend.software_chip():
            print("These times are the software NPU's on this CPU. They say nothing of a card.")
    else:
        names = ("model", "speculative_config", "requests")
        if serve_arguments or any(getattr(options, n) != parser.get_default(n) for n in names):
            parser.error("only --output applies to the counts; add --serve to time a server")
        from tools.bench import counts

        counts.run(options.output)


if __name__ == "__main__":
    main()
