"""Runs one case of cases.toml."""

import functools
import json
import tomllib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tools.nightly import gsm8k
from tools.server import serve

ROOT = Path(__file__).resolve().parents[2]


@dataclass(frozen=True)
class Case:
    model: str
    speculation: dict[str, Any]
    min_accuracy: float
    min_acceptance_length: float
    max_accuracy_loss: float = 0.03
    arguments: list[str] = field(default_factory=list)
    needs_card: bool = True
    questions: int = 500
    questions_file: str | None = None
    concurrency: int = 32
    max_tokens: int = 1024


@dataclass(frozen=True)
class Result:
    accuracy: float
    acceptance_length: float


def cases() -> dict[str, Case]:
    tables = tomllib.loads(Path(__file__).with_name("cases.toml").read_text())
    return {name: Case(**table) for name, table in tables.items()}


def measure(case: Case, speculate: bool) -> Result:
    rows = gsm8k.load(case.questions, ROOT / case.questions_file if case.questions_file else None)
    flags = ["--max-model-len", "2048", "--max-num-seqs", str(case.concurrency), *case.arguments]
    if speculate:
        flags += ["--speculative-config", json.dumps(case.speculation)]
    with (
        serve(case.model, *flags, cwd=ROOT, start_seconds=3600) as server,  # It may download.
        ThreadPoolExecutor(case.concurrency) as pool,
    ):
        ask = functools.partial(server.ask, max_tokens=case.max_tokens)
        answers = list(pool.map(ask, [row["question"] for row in rows]))
        return Result(gsm8k.accuracy(rows, answers), server.acceptance_length())


def shortfalls(case: Case, plain: Result, drafted: Result) -> list[str]:
    floors = {
        "accuracy without speculation": (plain.accuracy, case.min_accuracy),
        "accuracy with speculation": (drafted.accuracy, plain.accuracy - case.max_accuracy_loss),
        "acceptance length": (drafted.acceptance_length, case.min_acceptance_length),
    }
    return [
        f"The {name} is {value:.3f}, below {floor:.3f}."
        for name, (value, floor) in floors.items()
        if round(value - floor, 9) < 0
    ]
