"""Memory for more log-probabilities than vLLM's default allows, and the requests that it holds.

vLLM gives every row of a step as many as its widest request asks for, and keeps a prompt's steps on
the card until the prompt ends. So what a request can cost depends on its width alone.
"""

from dataclasses import dataclass

from vllm import SamplingParams
from vllm.config import ModelConfig, VllmConfig
from vllm.exceptions import VLLMValidationError
from vllm.utils.math_utils import cdiv
from vllm.utils.mem_constants import GiB_bytes
from vllm.v1.worker.gpu.sample import prompt_logprob

PROFILED = ModelConfig.max_logprobs  # The profile at start-up covers vLLM's default.
ALLOWANCE = 2 * GiB_bytes  # The most that is set aside for answers, and again for prompts.
# Bytes for one log-probability, from vLLM's compute_topk_scores and PromptLogprobsWorker.
RESULT_BYTES = 8 + 4  # An id and a score.
WORKING_BYTES = 2 * RESULT_BYTES  # While they are found, or joined.
HELD_BYTES = 16  # For prompt_logprob_token_ids, the dearest: an id, a score and masks.


@dataclass(frozen=True)
class Limits:
    """The most log-probabilities that a request may ask for at each token."""

    answer: int
    prompt: int
    vocabulary: int

    def check(self, params: SamplingParams) -> None:
        self._check("logprobs", params.logprobs, self.answer, "--max-num-seqs")
        for_prompts = "--max-model-len or --max-num-batched-tokens"
        self._check("prompt_logprobs", params.prompt_logprobs, self.prompt, for_prompts)
        if (ids := params.prompt_logprob_token_ids) is not None:
            self._check("prompt_logprob_token_ids", len(ids[0]), self.prompt, for_prompts)

    def _check(self, parameter: str, asked: int | None, most: int, flags: str) -> None:
        count = self.vocabulary if asked == -1 else asked
        if count is None or count <= most:
            return
        if most == self.vocabulary:
            limit = f"the vocabulary has {most}. Ask for fewer."
        else:
            limit = f"the memory set aside holds {most}. Ask for fewer, or lower {flags}."
        raise VLLMValidationError(
            f"{parameter} asks for {count} log-probabilities at each token, and {limit}",
            parameter=parameter,
            value=count,
        )


def limits(config: VllmConfig) -> Limits:
    def most(column_bytes: int) -> int:
        # One more column holds the token itself.
        return min(_allowed(config), max(ALLOWANCE // column_bytes - 1, PROFILED))

    return Limits(
        answer=most(_answer_column_bytes(config)),
        prompt=most(_prompt_column_bytes(config)),
        vocabulary=config.model_config.get_vocab_size(),
    )


def reserve(config: VllmConfig) -> int:
    """The bytes to set aside on a rank that samples."""
    allowed = _allowed(config)
    if allowed <= PROFILED:
        return 0
    num_columns = allowed + 1
    for_answers = min(num_columns * _answer_column_bytes(config), ALLOWANCE)
    for_prompts = min(num_columns * _prompt_column_bytes(config), ALLOWANCE)
    return for_answers + for_prompts


def note(config: VllmConfig) -> str | None:
    most = limits(config)
    if min(most.answer, most.prompt) == _allowed(config):
        return None
    return (
        f"--max-logprobs {config.model_config.max_logprobs} is limited by memory: a request may "
        f"ask for {most.answer} logprobs and {most.prompt} prompt_logprobs."
    )


def _allowed(config: VllmConfig) -> int:
    model = config.model_config
    vocabulary = model.get_vocab_size()
    return vocabulary if model.max_logprobs == -1 else min(model.max_logprobs, vocabulary)


def _answer_column_bytes(config: VllmConfig) -> int:
    scheduler = config.scheduler_config
    rows = scheduler.max_num_seqs * config.uniform_decode_query_len
    earlier_steps = max(config.max_concurrent_batches - 1, 1)
    row_bytes = WORKING_BYTES + earlier_steps * RESULT_BYTES
    return min(rows, scheduler.max_num_batched_tokens) * row_bytes


def _prompt_column_bytes(config: VllmConfig) -> int:
    scheduler = config.scheduler_config
    max_model_len = config.model_config.max_model_len
    budget = scheduler.max_num_batched_tokens
    chunk = min(
        budget,
        scheduler.max_num_scheduled_tokens or budget,
        scheduler.long_prefill_token_threshold or budget,
    )
    steps = cdiv(max_model_len, chunk) + config.max_concurrent_batches
    held_rows = steps * budget + max_model_len  # At its end, a prompt's rows are copied together.
    return held_rows * HELD_BYTES + min(budget, prompt_logprob.CHUNK_SIZE) * WORKING_BYTES
