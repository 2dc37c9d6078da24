"""`vllm-ascend plan`: what `vllm serve` would admit, capture and hold with the same arguments."""

import argparse
import json
import math
import os
import sys
from typing import TYPE_CHECKING

from vllm_ascend import register_platform, software_chip
from vllm_ascend.cli.plan.table import proposal_lines, table
from vllm_ascend.device.chips import CARD_GIB, CHIPS

if TYPE_CHECKING:
    from vllm.config import VllmConfig


def _gib(text: str) -> float:
    size = float(text)
    if not 0 < size < math.inf:
        raise ValueError(text)
    return size


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="vllm-ascend plan",
        usage="%(prog)s [options] MODEL [arguments of `vllm serve`]",
        description="Show the admitted requests, memory, graphs and streams. Needs no weights.",
        allow_abbrev=False,
    )
    parser.add_argument("--chip", type=str.lower, choices=CHIPS, help="default: this card, or a2")
    card = parser.add_mutually_exclusive_group()
    card.add_argument(
        "--card-gb", type=int, choices=CARD_GIB, help="as it is sold; default: this card, or 64"
    )
    card.add_argument(
        "--card-gib", type=_gib, metavar="GIB", help="any other card's memory, as torch sees it"
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    options, serve_arguments = parser.parse_known_args(argv)
    if not serve_arguments:
        parser.error("name a model, as for `vllm serve`")

    if not register_platform():  # vLLM needs some device to build its configuration for.
        os.environ["VLLM_ASCEND_SIM"] = options.chip or "a2"
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")
    from vllm_ascend.cli.serve_arguments import read
    from vllm_ascend.device import runtime

    gib = options.card_gib or CARD_GIB.get(options.card_gb)
    if gib is None and (options.chip or software_chip()):
        gib = CARD_GIB[64]
    with runtime.assuming(CHIPS.get(options.chip)):
        try:
            arguments, config = read(serve_arguments)
        except Exception as error:  # Whatever stops vLLM here would stop the server too.
            return _refuse(error)
        return _plan(serve_arguments, arguments, config, gib, as_json=options.json)


def _plan(
    argv: list[str],
    arguments: argparse.Namespace,
    config: "VllmConfig",
    gib: float | None,
    as_json: bool,
) -> int:
    # These need the device, which reading has brought up.
    from vllm_ascend.cli.plan.facts import facts_of
    from vllm_ascend.cli.plan.proposal import proposal
    from vllm_ascend.deployment.memory.advice import DoesNotFit

    try:
        facts = facts_of(arguments, config, gib)
    except DoesNotFit as error:
        status = _refuse(error)
        proposed = proposal(argv, arguments, error.account)
        print(json.dumps({"proposal": proposed}, indent=2) if as_json else proposal_lines(proposed))
        return status
    except Exception as error:
        return _refuse(error)
    print(json.dumps(facts, indent=2) if as_json else table(facts))
    return 0


def _refuse(error: Exception) -> int:
    from vllm_ascend.errors import sentence_of

    print(f"`vllm serve` would refuse this: {sentence_of(error)}", file=sys.stderr)
    return 1
