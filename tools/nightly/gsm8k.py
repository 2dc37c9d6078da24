"""GSM8K's questions, and the marking of answers."""

import json
import re
from pathlib import Path

NUMBER = re.compile(r"(?:(?<![\w)])-)?\d[\d,]*(?:\.\d+)?")


def load(count: int, file: Path | None = None) -> list[dict[str, str]]:
    """The first rows of the test set, or of a JSON Lines file in its format."""
    if file:
        return [json.loads(line) for line in file.read_text().splitlines()[:count]]
    from datasets import load_dataset

    return list(load_dataset("openai/gsm8k", "main", split=f"test[:{count}]"))


def final_number(text: str) -> float | None:
    """The number that a model boxes, or else the last one, where GSM8K puts its own."""
    boxed = re.findall(r"\\boxed\{(.*)", text.replace("{,}", ""))
    numbers = NUMBER.findall(boxed[-1])[:1] if boxed else NUMBER.findall(text)
    return float(numbers[-1].replace(",", "")) if numbers else None


def accuracy(rows: list[dict[str, str]], answers: list[str]) -> float:
    pairs = zip(rows, answers, strict=True)
    return sum(final_number(row["answer"]) == final_number(text) for row, text in pairs) / len(rows)
