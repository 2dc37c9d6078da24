"""Tells a weak draft from a broken one. Verification hides both: the text is right either way."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from vllm_ascend.cli.check.isolation import Stopped, isolated
from vllm_ascend.cli.check.report import Finding

NAME = "The draft under graphs and in eager mode"
# Their lengths differ, so that the batch shrinks through several graphs.
PROMPTS = {
    "Write a Python function that returns the n-th Fibonacci number.": 128,
    "Explain why the sky is blue.": 112,
    "A train travels 180 km in 2 hours. How far does it go in 5 hours? Show your steps.": 96,
    "Write a short story about a lighthouse keeper.": 128,
    "List five tips for sleeping well.": 80,
    "What is the difference between a list and a tuple in Python?": 112,
    "Write an email that asks a colleague to move a meeting to Friday.": 64,
    "Describe how photosynthesis works.": 96,
}
FEWEST_STEPS = 50
# These are rates of acceptance at the first position.
CHANCE = 0.05  # Guessing common tokens reaches this.
USEFUL = 0.5  # From here on a draft repays its cost.


@dataclass(frozen=True)
class Acceptance:
    steps: int
    accepted: list[int]  # By position in the draft.

    @property
    def rates(self) -> list[float]:
        return [count / max(self.steps, 1) for count in self.accepted]

    def __str__(self) -> str:
        rates = " ".join(f"{rate:4.0%}" for rate in self.rates)
        return f"{rates}   {1 + sum(self.rates):.2f} tokens a step, in {self.steps} steps"


def speculative_config(given: dict[str, Any] | None, flags: dict[str, Any]) -> dict[str, Any]:
    """`given` is --speculative-config, which is checked as it stands. Our flags may add to it."""
    if given is None:
        if "model" not in flags:
            raise ValueError("There is no draft to check. Pass --draft or --speculative-config.")
        return {"num_speculative_tokens": 4} | flags
    for key in given.keys() & flags.keys():
        if given[key] != flags[key]:
            raise ValueError(
                f"--speculative-config has {key} {given[key]!r}, and a flag of this command has "
                f"{flags[key]!r}. Drop one of them."
            )
    return flags | given


def _measure(
    arguments: list[str], speculation: dict[str, Any], eager: bool
) -> Iterator[Acceptance]:
    from vllm import LLM, EngineArgs, SamplingParams
    from vllm.renderers.chat_utils.types import ChatCompletionMessageParam
    from vllm.utils.argparse_utils import FlexibleArgumentParser
    from vllm.v1.metrics.reader import Counter, Vector

    parser = EngineArgs.add_cli_args(FlexibleArgumentParser(prog="vllm-ascend check"))
    small = ["--max-model-len", "1024", "--max-num-seqs", str(len(PROMPTS))]
    options = EngineArgs.from_cli_args(parser.parse_args([*small, *arguments]))
    options.speculative_config = speculative_config(options.speculative_config, speculation)
    options.enforce_eager = eager
    llm = LLM.from_engine_args(options)
    mode = llm.llm_engine.vllm_config.compilation_config.cudagraph_mode
    if not eager and not mode.has_full_cudagraphs():
        raise ValueError(f"The graph mode is {mode}, so there is nothing to compare.")
    conversations: list[list[ChatCompletionMessageParam]] = [
        [{"role": "user", "content": prompt}] for prompt in PROMPTS
    ]
    llm.chat(
        conversations,
        [SamplingParams(temperature=0, max_tokens=length) for length in PROMPTS.values()],
        chat_template_kwargs={"enable_thinking": False},  # As Qwen3's drafts were trained.
    )
    metrics = {
        metric.name.removeprefix("vllm:spec_decode_"): metric for metric in llm.get_metrics()
    }
    llm.llm_engine.engine_core.shutdown()  # The next engine needs the device's memory.
    steps = metrics["num_drafts"]
    accepted = metrics["num_accepted_tokens_per_pos"]
    assert isinstance(steps, Counter) and isinstance(accepted, Vector)
    yield Acceptance(steps.value, accepted.values)


def _differ(first: Acceptance, second: Acceptance) -> bool:
    """By more than three standard errors at some position: a near-tie can change an answer."""
    for one, other in zip(first.rates, second.rates, strict=True):
        mean = (one + other) / 2
        error = math.sqrt(mean * (1 - mean) * (1 / first.steps + 1 / second.steps))
        if abs(one - other) > 3 * error:
            return True
    return False


def judge(eager: Acceptance, graphs: Acceptance) -> Finding:
    table = f"Accepted by position\neager  {eager}\ngraphs {graphs}\n"
    if min(eager.steps, graphs.steps) < FEWEST_STEPS:
        passed, verdict = False, "The answers were too short to judge. Use a chat model."
    elif _differ(eager, graphs):
        passed, verdict = False, "Broken under graphs. Serve with --enforce-eager, and report this."
    elif eager.rates[0] < CHANCE:
        passed, verdict = False, "Broken in both modes. Check that the draft is for this model."
    elif eager.rates[0] < USEFUL:
        passed, verdict = True, "Weak, not broken: graphs and eager mode agree."
    else:
        passed, verdict = True, "Healthy: graphs and eager mode agree."
    return Finding("ok" if passed else "FAIL", NAME, table + verdict)


def examine(arguments: list[str], speculation: dict[str, Any], timeout: float) -> Finding:
    from tqdm import tqdm

    runs: list[Acceptance] = []
    for mode in tqdm(("eager", "graphs"), desc=NAME, leave=False, disable=None, unit="engine"):
        try:
            runs += isolated(_measure, arguments, speculation, mode == "eager", timeout=timeout)
        except Stopped as stop:
            return Finding("FAIL", NAME, f"The engine failed ({mode}). {stop}")
    return judge(*runs)
