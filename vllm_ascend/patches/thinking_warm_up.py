"""Gives the sampler's warm-up a thinking budget.

Cause: vLLM's warm-up request sets none, so the budget's two kernels would compile while serving,
which stalls a card for seconds. Remove when `SamplingParams.for_sampler_warmup` sets one.
"""

from vllm import SamplingParams

stock_params = SamplingParams.for_sampler_warmup


def _with_a_budget() -> SamplingParams:
    params = stock_params()
    params.thinking_token_budget = 1
    return params


def apply() -> None:
    SamplingParams.for_sampler_warmup = staticmethod(_with_a_budget)
