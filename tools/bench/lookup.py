"""Tokens in a step on SmolLM2: the demo's drafts alone, with lookup, and with a longer K too."""

from collections import Counter

from vllm import LLM, SamplingParams

from tools.bench.demo import OPTIONS
from tools.bench.lookup_prompts import MEASURED, TUNING
from tools.bench.processes import in_own_process
from vllm_ascend.cli import demo

PROMPT_SETS = {"measured": MEASURED, "tuning": TUNING}
ANSWER_TOKENS = 64
LONGER_K = 15
SETTINGS = {
    "alone": {},
    "lookup": {"speculator_options": {"lookup": True}},
    f"lookup, K = {LONGER_K}": {
        "num_speculative_tokens": LONGER_K,
        "speculator_options": {"lookup": True, "draft_tokens": demo.DRAFT_TOKENS},
    },
}


def _tokens_in_a_step(speculation: dict[str, object], prompt_set: str) -> dict[str, float]:
    """For each kind of prompt. Neither the prefill's token counts, nor any after the last."""
    llm = LLM(
        demo.MODEL, speculative_config=speculation, max_num_seqs=16, enforce_eager=True, **OPTIONS
    )
    engine = llm.llm_engine
    kinds = {}
    for kind, prompts in PROMPT_SETS[prompt_set].items():
        chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
        encoded = llm.get_tokenizer().apply_chat_template(
            chats, add_generation_prompt=True, return_dict=True
        )
        for token_ids in encoded["input_ids"]:
            request_id = str(len(kinds))
            kinds[request_id] = kind
            params = SamplingParams(temperature=0, max_tokens=ANSWER_TOKENS)
            engine.add_request(request_id, {"prompt_token_ids": token_ids}, params)

    tokens: Counter[str] = Counter()
    steps: Counter[str] = Counter()
    while engine.has_unfinished_requests():
        for output in engine.step():
            kind = kinds[output.request_id]
            num_decoded = len(output.outputs[0].token_ids) - 1
            if num_decoded:
                steps[kind] += 1
            if output.finished:
                tokens[kind] += num_decoded
    return {kind: tokens[kind] / steps[kind] for kind in PROMPT_SETS[prompt_set]}


def run(prompt_set: str) -> None:
    kinds = list(PROMPT_SETS[prompt_set])
    print(f"| Draft | {' | '.join(kinds)} |\n|---|{'---|' * len(kinds)}")
    for method in ("dflash", "dspark"):
        results = {}
        for name, setting in SETTINGS.items():
            speculation = demo.speculation(method) | setting
            results[name] = in_own_process(_tokens_in_a_step, speculation, prompt_set)
            cells = [
                f"{length:.2f} ({length / results['alone'][kind]:.2f}×)"
                for kind, length in results[name].items()
            ]
            print(f"| {method}, {name} | {' | '.join(cells)} |", flush=True)
