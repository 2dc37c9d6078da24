"""The demo's figures: the drafts' acceptance, and the software NPU's speed beside transformers."""

import time
from collections.abc import Callable

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from vllm import SamplingParams

from tests.support.engine import Engine, greedy
from tools.fit_draft.answers import ANSWER_TOKENS
from tools.fit_draft.prompts import HELD_OUT
from vllm_ascend.cli import demo

OPTIONS = dict(dtype="bfloat16", kv_cache_memory_bytes=1 << 28, max_num_batched_tokens=256)
TIMED_TOKENS = 48


def _seconds_per_token(generate: Callable[[int], object]) -> float:
    def seconds(tokens: int) -> float:
        start = time.perf_counter()
        generate(tokens)
        return time.perf_counter() - start

    return min(seconds(1 + TIMED_TOKENS) - seconds(1) for _ in range(3)) / TIMED_TOKENS


def run() -> None:
    tokenizer = AutoTokenizer.from_pretrained(demo.MODEL)
    chats = [[{"role": "user", "content": prompt}] for prompt in HELD_OUT]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    quiet = {"VLLM_LOGGING_LEVEL": "ERROR"}
    for method in ("dflash", "dspark"):
        speculation = demo.speculation(method)
        with Engine(
            demo.MODEL, quiet, speculative_config=speculation, max_num_seqs=16, **OPTIONS
        ) as engine:
            engine.generate(prompts, SamplingParams(temperature=0, max_tokens=ANSWER_TOKENS))
            accepted = engine.counter("vllm:spec_decode_num_accepted_tokens")
            drafts = engine.counter("vllm:spec_decode_num_drafts")
        print(f"{method}: acceptance length {1 + accepted / drafts:.2f} over {drafts} drafts")

    model = AutoModelForCausalLM.from_pretrained(demo.MODEL, dtype=torch.bfloat16)
    ids = torch.tensor(prompts[:1])
    theirs = _seconds_per_token(
        lambda n: model.generate(ids, do_sample=False, min_new_tokens=n, max_new_tokens=n)
    )
    with Engine(demo.MODEL, quiet, max_num_seqs=1, **OPTIONS) as engine:
        ours = _seconds_per_token(lambda n: engine.generate(prompts[:1], greedy(n)))
    print(f"The software NPU decodes at {theirs / ours:.2f} times the speed of transformers.")
