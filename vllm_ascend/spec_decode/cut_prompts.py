"""How a prefill server's scheduler tells its proposer of the tokens that it has cut off."""

from vllm import SamplingParams


class CutPromptParams(SamplingParams):
    """A class of its own, since a client can write to `extra_args`."""

    cut_token_ids: list[int] | None = None
