"""Holds a configuration to the table: first as the user gave it, and then as vLLM filled it in."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum
from typing import Any

from pydantic.fields import FieldInfo
from vllm.config import CompilationConfig, VllmConfig
from vllm.engine.arg_utils import EngineArgs

from vllm_ascend.deployment.settings.rules import Ignored, Nested, Refused, Rule
from vllm_ascend.deployment.settings.table import FLAGS, rules_of

# vLLM chooses these for some models, from among the kernels of other devices.
KERNEL_CHOICES = (
    "attention_config.backend",
    "model_config.multimodal_config.mm_encoder_attn_backend",
)


@dataclass(frozen=True)
class Setting:
    """One field of a configuration."""

    owner: Any  # It is an instance of any of vLLM's config classes.
    path: str  # The attributes that lead to it from VllmConfig, with dots between them.
    rule: Rule

    @property
    def name(self) -> str:
        return self.path.rpartition(".")[2]

    @property
    def value(self) -> object:
        value = getattr(self.owner, self.name)
        return value.name if isinstance(value, Enum) else value

    @property
    def flag(self) -> str:
        """What a user of `vllm serve` types."""
        section, _, key = self.path.partition(".")
        if self.path in FLAGS:
            return FLAGS[self.path]
        if section != "speculative_config" and self.name in EngineArgs.__dataclass_fields__:
            return f"--{self.name.replace('_', '-')}"
        if section in EngineArgs.__dataclass_fields__:
            return f"--{section.replace('_', '-')}.{key}"
        return self.path  # Only Python can set it.

    @property
    def default(self) -> object:
        # vLLM has filled these defaults in by the time that it builds the whole configuration.
        if isinstance(self.owner, CompilationConfig):
            return getattr(CompilationConfig(), self.name)
        field = self.owner.__dataclass_fields__[self.name]
        if isinstance(field.default, FieldInfo):
            return field.default.get_default(call_default_factory=True)
        if field.default_factory is not dataclasses.MISSING:
            return field.default_factory()
        return field.default

    def reset(self) -> None:
        setattr(self.owner, self.name, self.default)


@dataclass(frozen=True)
class Review:
    """Sentences about what the user gave."""

    causes: dict[str, str]  # Each is under its setting's path.
    notes: list[str]


def settings_of(owner: object, prefix: str = "") -> Iterator[Setting]:
    for name, rule in rules_of(type(owner)).items():
        if not isinstance(rule, Nested):
            yield Setting(owner, prefix + name, rule)
        elif (nested := getattr(owner, name)) is not None:
            yield from settings_of(nested, f"{prefix}{name}.")


@contextmanager
def reviewing(config: VllmConfig) -> Iterator[None]:
    """vLLM fills the configuration in within this, by when the ignored settings are gone."""
    review = _review(config)
    # As an attribute that is no field, it travels to the workers but not into vLLM's copies.
    config.ascend_review = review  # type: ignore[attr-defined]
    try:
        yield
    except Exception as error:
        # vLLM may fail on a refused setting first, and advise what we would refuse next.
        if any(cause not in str(error) for cause in review.causes.values()):
            raise ValueError(" ".join(review.causes.values())) from error
        raise


def _review(config: VllmConfig) -> Review:
    review = Review(causes={}, notes=[])
    for setting in settings_of(config):
        rule = setting.rule
        if isinstance(rule, Ignored):
            if setting.value not in rule.unless:
                _ignore(setting, rule.because, review)
        elif isinstance(rule, Refused) and _is_unserved(setting, rule, config):
            if rule.matters(config):
                review.causes[setting.path] = _refusal(setting, rule)
            else:
                _ignore(setting, rule.because, review)
    return review


def review_of(config: VllmConfig) -> Review | None:
    """None for the copies that vLLM makes, as for a draft. No user gave what those hold."""
    return vars(config).get("ascend_review")


def note_ignored(config: VllmConfig, given: str, because: str) -> None:
    """For a setting that is served with other values, or for other models."""
    if review := review_of(config):
        review.notes.append(_ignored(given, because))


def drop_kernel_choices(config: VllmConfig) -> None:
    """Whether such a model is served depends on its layers, and not on vLLM's choice."""
    for setting, _ in _chosen_by_vllm(config):
        if setting.path in KERNEL_CHOICES:
            setting.reset()


def causes(config: VllmConfig) -> Iterator[str]:
    if review := review_of(config):
        yield from review.causes.values()
    for setting, rule in _chosen_by_vllm(config):
        yield (
            f"vLLM sets {setting.path} for the model {config.model_config.model}, which is not "
            f"supported on Ascend: {rule.because}."
        )


def notes(config: VllmConfig) -> list[str]:
    review = review_of(config)
    return review.notes if review else []


def _chosen_by_vllm(config: VllmConfig) -> Iterator[tuple[Setting, Refused]]:
    review = review_of(config)
    if review is None:
        return
    for setting in settings_of(config):
        rule = setting.rule
        if not isinstance(rule, Refused) or setting.path in review.causes:
            continue
        if _is_unserved(setting, rule, config) and rule.matters(config):
            yield setting, rule


def _is_unserved(setting: Setting, rule: Refused, config: VllmConfig) -> bool:
    value = setting.value
    if not value or rule.implied(config):
        return False
    if rule.only:
        return value in rule.only
    choices = value if isinstance(value, list) else [value]
    return any(choice not in rule.values for choice in choices)


def _ignore(setting: Setting, because: str, review: Review) -> None:
    if getattr(setting.owner, setting.name) != setting.default:
        review.notes.append(_ignored(setting.flag, because))
        setting.reset()


def _ignored(given: str, because: str) -> str:
    return f"{given} is ignored on Ascend: {because}."


def _refusal(setting: Setting, rule: Refused) -> str:
    given = f"{setting.flag} {setting.value}" if rule.values or rule.only else setting.flag
    fix = f"Use {' or '.join(map(str, rule.values))}." if rule.values else rule.fix
    return f"{given} is not supported on Ascend: {rule.because}. {fix}"
