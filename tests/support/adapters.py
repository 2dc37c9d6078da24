"""Adapters that `peft` writes, and `peft` as their judge."""

import asyncio
import copy
import itertools
import uuid
from dataclasses import dataclass

import peft
import pytest
import torch
from vllm.lora.request import LoRARequest

from tests.support.engine import EXACT, greedy
from tests.support.reference import Answer, assert_greedy

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
MLP = ["gate_proj", "up_proj", "down_proj"]
OPTIONS = dict(enable_lora=True, max_loras=2, max_lora_rank=8)
_ids = itertools.count(1)


@dataclass
class Adapter:
    request: LoRARequest | None  # None stands for the plain model.
    model: torch.nn.Module


def write(checkpoints, target, folder=None, dtype=None, safetensors=True, edit=None, **options):
    """`options` are LoraConfig's. `edit` is called with the model, before it is saved."""
    number = next(_ids)
    folder = str(folder or checkpoints.root / f"adapter-{number}")
    config = peft.LoraConfig(**dict(r=8, lora_alpha=16, target_modules=ATTENTION + MLP) | options)
    torch.manual_seed(number)
    model = peft.get_peft_model(copy.deepcopy(checkpoints.models[target]), config)
    for name, weight in model.eval().requires_grad_(False).named_parameters():
        if "lora_B" in name and "visual" not in name:  # As if trained on text.
            weight.normal_(std=0.1)
        if dtype and "lora_" in name:
            weight.data = weight.data.to(dtype)
    if edit:
        edit(model)
    model.save_pretrained(folder, safe_serialization=safetensors)
    return Adapter(LoRARequest(f"adapter-{number}", number, folder), model.float())


def plain(checkpoints, target):
    return Adapter(None, checkpoints.models[target])


def load(engine, request):
    return engine.call(lambda llm: llm.llm_engine.add_lora(request))


def tokens(engine, prompts, chosen, params=None):
    """All at once, each prompt with its adapter in `chosen`."""
    prompts = [{"prompt_token_ids": prompt} for prompt in prompts]
    requests, params = [adapter.request for adapter in chosen], params or greedy(10)
    outputs = engine.call(
        lambda llm: llm.generate(prompts, params, lora_request=requests, use_tqdm=False)
    )
    return list(map(Answer.of_output, outputs))


def tokens_on_ranks(engine, prompts, chosen, ranks):
    """The same for an asynchronous engine."""
    requests, params = [adapter.request for adapter in chosen], greedy(10)

    async def every(llm):
        async def one(prompt, request, rank):
            where = dict(lora_request=request, data_parallel_rank=rank)
            stream = llm.generate({"prompt_token_ids": prompt}, params, uuid.uuid4().hex, **where)
            return [output async for output in stream][-1]

        return await asyncio.gather(*map(one, prompts, requests, ranks))

    return list(map(Answer.of_output, engine.call_async(every)))


def assert_as_peft(prompts, chosen, answers, exact=EXACT):
    """Without its adapter, the model must fail the same comparison."""
    for prompt, adapter, answer in zip(prompts, chosen, answers, strict=True):
        assert_greedy(adapter.model, [prompt], [answer], exact)
        if adapter.request and exact:
            with adapter.model.disable_adapter(), pytest.raises(AssertionError):
                assert_greedy(adapter.model, [prompt], [answer], exact)


def in_turn(adapters, prompts):
    return list(itertools.islice(itertools.cycle(adapters), len(prompts)))
