"""Drafts, as their trainers save them."""

from collections.abc import Iterator

from vllm.config import SpeculativeConfig

from vllm_ascend.spec_decode import DRAFTS


def causes(spec: SpeculativeConfig) -> Iterator[str]:
    """Why this draft cannot serve beside this target, in a sentence each."""
    if spec.method in ("dflash", "dspark") and spec.draft_model_config.architecture not in DRAFTS:
        yield (
            f"The draft architecture {spec.draft_model_config.architecture} is not supported on "
            f"Ascend. Use one of {', '.join(DRAFTS)}."
        )
