"""`vllm-ascend tune`: measures which speculative setting serves fastest."""

import argparse
import os
import signal
import sys
from pathlib import Path

from vllm_ascend import register_platform
from vllm_ascend.cli.check.command import positive
from vllm_ascend.cli.check.isolation import Stopped
from vllm_ascend.cli.demo import LOCAL

QUIET = {"VLLM_LOGGING_LEVEL": "ERROR", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="vllm-ascend tune",
        usage="%(prog)s MODEL --speculative-config JSON [options] [arguments of `vllm serve`]",
        description="Time no speculation, several K, adaptive verification and lookup, "
        "and choose one.",
        epilog="It also takes the dataset and sampling arguments of `vllm bench serve`, and its "
        "latency limit, as in --goodput ttft:500 tpot:40.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--concurrency",
        metavar="N",
        type=positive,
        nargs="+",
        help="default: 1 8 32 128 and --max-num-seqs",
    )
    parser.add_argument(
        "--draft-tokens",
        metavar="K",
        type=positive,
        nargs="+",
        help="default: the trained K, halved down to 1",
    )
    parser.add_argument(
        "--repeats", metavar="N", type=positive, default=3, help="of each measurement: 3"
    )
    parser.add_argument(
        "--output", metavar="FOLDER", type=Path, default="tune-results", help="tune-results"
    )
    parser.add_argument(
        "--reuse", metavar="FOLDER", type=Path, help="results from other versions or variables"
    )
    options, rest = parser.parse_known_args(argv)
    if not rest:
        parser.error("name a model, as for `vllm serve`")
    if options.repeats < 2:
        parser.error("--repeats must be at least 2, to tell a difference from noise")

    if not register_platform():
        print("No Ascend card found: using the software NPU, which runs on the CPU.")
        os.environ["VLLM_ASCEND_SIM"] = "a2"
    for name, value in (LOCAL | QUIET).items():
        os.environ.setdefault(name, value)
    os.environ["no_proxy"] = f"127.0.0.1,{os.getenv('no_proxy') or os.getenv('NO_PROXY', '')}"
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    from vllm_ascend.errors import sentence_of

    try:
        from vllm_ascend.cli.tune.search import run

        run(options, rest)
    except KeyboardInterrupt:
        print("\nInterrupted. Run the same command to resume.", file=sys.stderr)
        return 130
    except (ValueError, RuntimeError, OSError, Stopped) as error:
        print(sentence_of(error), file=sys.stderr)
        return 1
    return 0
