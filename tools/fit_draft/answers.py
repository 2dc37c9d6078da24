"""The target's greedy answers, with the hidden states that a draft reads."""

from typing import TypedDict

import torch
from tqdm import tqdm
from transformers import AutoTokenizer, PreTrainedModel

TARGET_LAYERS = [14, 28]
ANSWER_TOKENS = 96
BATCH = 64


class Answer(TypedDict):
    tokens: torch.Tensor
    features: torch.Tensor  # One row for each token but the last.
    prompt_len: int


@torch.no_grad()
def collect_answers(target: PreTrainedModel, prompts: list[str]) -> list[Answer]:
    tokenizer = AutoTokenizer.from_pretrained(target.name_or_path, padding_side="left")
    answers = []
    for start in tqdm(range(0, len(prompts), BATCH), desc="answering"):
        batch = tokenizer.apply_chat_template(
            [[{"role": "user", "content": p}] for p in prompts[start : start + BATCH]],
            add_generation_prompt=True,
            padding=True,
            return_tensors="pt",
        )
        result = target.generate(
            **batch,
            do_sample=False,
            max_new_tokens=ANSWER_TOKENS,
            output_hidden_states=True,
            return_dict_in_generate=True,
        )
        steps = [
            torch.cat([layers[i + 1] for i in TARGET_LAYERS], dim=-1)
            for layers in result.hidden_states
        ]
        width = batch["input_ids"].shape[1]
        for tokens, features, mask in zip(
            result.sequences, torch.cat(steps, dim=1), batch["attention_mask"], strict=True
        ):
            first = width - int(mask.sum())
            stops = (tokens[width:] == tokenizer.eos_token_id).nonzero()
            end = width + int(stops[0]) + 1 if len(stops) else len(tokens)
            answers.append(
                Answer(
                    tokens=tokens[first:end].clone(),
                    features=features[first : end - 1].bfloat16(),
                    prompt_len=width - first,
                )
            )
    return answers
