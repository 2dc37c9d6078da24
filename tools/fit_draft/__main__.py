"""Usage: python -m tools.fit_draft {dflash,dspark}"""

import argparse
import random
from pathlib import Path

import torch
from tqdm import tqdm
from transformers import AutoModelForCausalLM

from tools.fit_draft.answers import Answer, collect_answers
from tools.fit_draft.drafts import DRAFT_TOKENS, DFlash, DSpark
from tools.fit_draft.prompts import fitting_prompts

TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
SEED = 0
ANSWERS_PER_STEP = 4
ANCHORS_PER_ANSWER = 32
RIVAL_TOKENS = 1024
EPOCHS = {"dflash": 14, "dspark": 10}


def fit(draft: DFlash, answers: list[Answer], epochs: int) -> None:
    answers = [a for a in answers if len(a["tokens"]) > a["prompt_len"] + DRAFT_TOKENS]
    counts = torch.cat([a["tokens"] for a in answers]).bincount(minlength=len(draft.embedding))
    common = counts.topk(RIVAL_TOKENS).indices
    steps = epochs * len(answers) // ANSWERS_PER_STEP
    optimizer = torch.optim.AdamW(draft.parameters(), weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, steps, pct_start=0.05)
    progress = tqdm(range(steps), desc="fitting", mininterval=10)
    for _ in progress:
        hidden, blocks = [], []
        for answer in random.sample(answers, ANSWERS_PER_STEP):
            tokens = answer["tokens"]
            starts = torch.arange(answer["prompt_len"], len(tokens) - DRAFT_TOKENS)
            anchors = starts[torch.randperm(len(starts))[:ANCHORS_PER_ANSWER]]
            hidden.append(draft.hidden_states(tokens, answer["features"], anchors))
            blocks.append(tokens[anchors[:, None] + torch.arange(DRAFT_TOKENS + 1)])
        # The whole vocabulary would cost ten times the draft: score a sample.
        rare = torch.multinomial(counts + 0.2, RIVAL_TOKENS * 2)
        vocabulary = torch.cat([torch.cat(blocks).flatten(), common, rare]).unique()
        loss = draft.loss(torch.cat(hidden), torch.cat(blocks), vocabulary)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(draft.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        progress.set_postfix(loss=loss.item(), refresh=False)


def main() -> None:
    parser = argparse.ArgumentParser(description="Fit a demo draft on SmolLM2's answers.")
    parser.add_argument("method", choices=EPOCHS)
    method = parser.parse_args().method

    target = AutoModelForCausalLM.from_pretrained(TARGET, dtype=torch.float32)
    cache = Path("build/answers.pt")
    if not cache.exists():
        cache.parent.mkdir(exist_ok=True)
        torch.save(collect_answers(target, fitting_prompts(SEED)), cache)

    random.seed(SEED)
    torch.manual_seed(SEED)
    draft = {"dflash": DFlash, "dspark": DSpark}[method](target)
    fit(draft, torch.load(cache), EPOCHS[method])
    draft.save(Path("vllm_ascend/cli/drafts", method))


if __name__ == "__main__":
    main()
