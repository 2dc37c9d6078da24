"""The demo's figures: the drafts' acceptance, and the software NPU's speed beside transformers."""

import time
from collections.abc import Callable

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from vllm import LLM, SamplingParams
from vllm.v1.metrics.reader import get_metrics_snapshot

from tools.bench.processes import in_own_process
from tools.fit_draft.answers import ANSWER_TOKENS
from tools.fit_draft.prompts import HELD_OUT
from vllm_ascend.cli import demo

OPTIONS = dict(
    dtype="bfloat16",
    kv_cache_memory_bytes=1 << 28,
    max_model_len=512,
    max_num_batched_tokens=256,
    disable_log_stats=False,
    use_tqdm_on_load=False,
)
TIMED_TOKENS = 48


def _seconds_per_token(generate: Callable[[int], object]) -> float:
    def seconds(tokens: int) -> float:
        start = time.perf_counter()
        generate(tokens)
        return time.perf_counter() - start

    return min(seconds(1 + TIMED_TOKENS) - seconds(1) for _ in range(3)) / TIMED_TOKENS


def _acceptance(method: str, prompts: list[list[int]]) -> str:
    llm = LLM(demo.MODEL, speculative_config=demo.speculation(method), max_num_seqs=16, **OPTIONS)
    llm.generate(prompts, SamplingParams(temperature=0, max_tokens=ANSWER_TOKENS), use_tqdm=False)
    metrics = get_metrics_snapshot()
    accepted = sum(m.value for m in metrics if m.name == "vllm:spec_decode_num_accepted_tokens")
    drafts = sum(m.value for m in metrics if m.name == "vllm:spec_decode_num_drafts")
    return f"{method}: acceptance length {1 + accepted / drafts:.2f} over {drafts} drafts"


def _ours(prompt: list[int]) -> float:
    llm = LLM(demo.MODEL, max_num_seqs=1, **OPTIONS)
    return _seconds_per_token(
        lambda n: llm.generate(
            [prompt], SamplingParams(temperature=0, max_tokens=n, ignore_eos=True), use_tqdm=False
        )
    )


def _transformers(prompt: list[int]) -> float:
    model = AutoModelForCausalLM.from_pretrained(demo.MODEL, dtype=torch.bfloat16)
    ids = torch.tensor([prompt])
    return _seconds_per_token(
        lambda n: model.generate(ids, do_sample=False, min_new_tokens=n, max_new_tokens=n)
    )


def run() -> None:
    tokenizer = AutoTokenizer.from_pretrained(demo.MODEL)
    chats = [[{"role": "user", "content": prompt}] for prompt in HELD_OUT]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    for method in ("dflash", "dspark"):
        print(in_own_process(_acceptance, method, prompts), flush=True)
    theirs = in_own_process(_transformers, prompts[0])
    ours = in_own_process(_ours, prompts[0])
    print(f"The software NPU decodes at {theirs / ours:.2f} times the speed of transformers.")
