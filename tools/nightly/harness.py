"""Runs one case of cases.toml."""

import functools
import json
import os
import tomllib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tools.nightly import gsm8k
from tools.server import serve

ROOT = Path(__file__).resolve().parents[2]
NEAR_TIE = 0.25  # Two steps of a bf16 logit between 16 and 32.


@dataclass(frozen=True)
class Case:
    model: str
    speculation: dict[str, Any]
    min_acceptance_length: float
    min_accuracy: float = 0
    min_agreement: float = 0.9
    max_accuracy_loss: float = 0.03
    arguments: list[str] = field(default_factory=list)
    needs_card: bool = True
    devices: int = 1
    modelscope: bool = False
    questions: int = 500
    questions_file: str | None = None
    concurrency: int = 32
    max_tokens: int = 1024


@dataclass(frozen=True)
class Result:
    accuracy: float
    acceptance_length: float
    # For each answer and token: what the API's `logprobs.content` says of it.
    answers: list[list[dict[str, Any]]] = field(repr=False)


def cases() -> dict[str, Case]:
    tables = tomllib.loads(Path(__file__).with_name("cases.toml").read_text())
    return {name: Case(**table) for name, table in tables.items()}


def measure(case: Case, speculate: bool) -> Result:
    questions_file = ROOT / case.questions_file if case.questions_file else None
    rows = gsm8k.load(case.questions, questions_file)
    flags = ["--max-model-len", "2048", "--max-num-seqs", str(case.concurrency), *case.arguments]
    if speculate:
        flags += ["--speculative-config", json.dumps(case.speculation)]
    env = dict(os.environ)
    if case.modelscope:
        env["VLLM_USE_MODELSCOPE"] = "true"
    with (
        serve(case.model, *flags, cwd=ROOT, env=env, start_seconds=3600) as server,  # It downloads.
        ThreadPoolExecutor(case.concurrency) as pool,
    ):
        ask = functools.partial(server.ask, max_tokens=case.max_tokens)
        choices = list(pool.map(ask, [row["question"] for row in rows]))
        accuracy = gsm8k.accuracy(rows, [choice["message"]["content"] for choice in choices])
        answers = [choice["logprobs"]["content"] for choice in choices]
        return Result(accuracy, server.acceptance_length(), answers)


def comparison(plain: Result, drafted: Result) -> Counter[str]:
    """Counts the answers that are identical, that part at a near-tie, and that differ."""

    def verdict(expected: list[dict[str, Any]], found: list[dict[str, Any]]) -> str:
        for one, other in zip(expected, found, strict=False):
            if one["token"] != other["token"]:
                lowest = one["logprob"] - NEAR_TIE - 1e-6
                close = [top["token"] for top in one["top_logprobs"] if top["logprob"] >= lowest]
                return "near-tie" if other["token"] in close else "different"
        return "identical" if len(expected) == len(found) else "different"

    return Counter(map(verdict, plain.answers, drafted.answers))


def shortfalls(case: Case, plain: Result, drafted: Result) -> list[str]:
    agreement = 1 - comparison(plain, drafted)["different"] / len(plain.answers)
    floors = {
        "agreement between the runs": (agreement, case.min_agreement),
        "accuracy without speculation": (plain.accuracy, case.min_accuracy),
        "accuracy with speculation": (drafted.accuracy, plain.accuracy - case.max_accuracy_loss),
        "acceptance length": (drafted.acceptance_length, case.min_acceptance_length),
    }
    return [
        f"The {name} is {value:.3f}, below {floor:.3f}."
        for name, (value, floor) in floors.items()
        if round(value - floor, 9) < 0
    ]
