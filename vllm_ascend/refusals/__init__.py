"""Holds a deployment to the support table, before any weights load."""

from collections.abc import Iterable


def refuse(causes: Iterable[str]) -> None:
    if sentences := list(dict.fromkeys(causes)):
        raise ValueError(" ".join(sentences))
