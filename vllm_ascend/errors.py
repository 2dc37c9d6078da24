"""Errors as sentences for a user."""

import traceback
from collections.abc import Iterable
from pathlib import Path

import pydantic
from pydantic_core import ErrorDetails


def refuse(causes: Iterable[str]) -> None:
    """Ends start-up with every cause at once, if there are any."""
    if sentences := list(dict.fromkeys(causes)):
        raise ValueError(" ".join(sentences))


def sentence_of(error: BaseException) -> str:
    """Puts another library's error in a form that a user can read."""
    if isinstance(error, pydantic.ValidationError):  # Its text dumps the whole configuration.
        return "; ".join(map(_invalid_field, error.errors()))
    if isinstance(error, ValueError | OSError) and str(error):
        return str(error)
    if message := " ".join(map(str, error.args)):
        # A missing key's message is only its name.
        return f"{message!r} is missing." if " " not in message else message
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"`{frame.line}` fails in {Path(frame.filename).name}."


def _invalid_field(detail: ErrorDetails) -> str:
    message = detail["msg"].removeprefix("Value error, ").removeprefix("Assertion failed, ")
    if not detail["loc"]:
        return message
    return f"{detail['loc'][0]} is {detail['input']!r}: {message}"
