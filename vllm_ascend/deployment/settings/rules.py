"""The classes of a setting. Each rule names some fields of one of vLLM's config classes."""

from collections.abc import Callable
from dataclasses import dataclass

from vllm.config import VllmConfig

Condition = Callable[[VllmConfig], bool]


@dataclass(frozen=True)
class Rule:
    fields: str  # Their names, between spaces.


@dataclass(frozen=True)
class Served(Rule):
    """It reaches the device or the plugin, and works."""

    # A speculative option's choices. Each of them runs in an engine test.
    values: tuple[object, ...] = ()


@dataclass(frozen=True)
class Neutral(Rule):
    """It has nothing to do with the platform: vLLM serves it on the host."""


@dataclass(frozen=True)
class Derived(Neutral):
    """No user sets it. vLLM works it out, or keeps its own state there."""


@dataclass(frozen=True)
class Nested(Rule):
    """It holds another config class, whose fields have rules of their own."""


@dataclass(frozen=True)
class Ignored(Rule):
    """It cannot change an answer. It goes back to its default, with a line in the log."""

    because: str
    unless: tuple[object, ...] = ()  # Values that describe what happens anyway.


@dataclass(frozen=True)
class Refused(Rule):
    """It ends start-up, unless it is left off or has one of the served `values`."""

    because: str
    values: tuple[object, ...] = ()
    only: tuple[object, ...] = ()  # If there are any, all other values are served.
    fix: str = "Remove it."  # Where it has no served values to name.
    # Where this is false the field asks for nothing, and is ignored.
    matters: Condition = lambda _: True
    # Where this is true vLLM has filled the field in, for a cause that has its own refusal.
    implied: Condition = lambda _: False
