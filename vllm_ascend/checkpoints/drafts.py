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


def trained_block_advice(spec: SpeculativeConfig) -> str | None:
    """Every row of a block sees the others, so a longer one spoils even the first drafts."""
    if spec.method not in ("dflash", "dspark"):
        return None
    if (block := getattr(spec.draft_model_config.hf_config, "block_size", None)) is None:
        return None
    trained = block - (not spec.speculator_config.sample_from_anchor)
    if spec.num_speculative_tokens <= trained:
        return None
    return (
        f"The draft was trained on blocks of {block}, which give {trained} draft tokens. At "
        f"{spec.num_speculative_tokens} it may have fewer accepted. Set num_speculative_tokens to "
        f"{trained}."
    )
