"""A cached prompt's last token is padded with drafts of token 0, which nobody proposed."""

import torch

from tests.support import probe
from tests.support.checkpoints import FAVOURITES
from tests.support.engine import greedy
from tests.support.reference import random_prompts

DRAFTED, DRAFTS = "vllm:spec_decode_num_draft_tokens", "vllm:spec_decode_num_drafts"


def block_and_one(model, block=128):
    """A prompt of one block plus one token, after which the target chooses token 0."""
    for seed in range(100):
        (prompt,) = random_prompts([block + 1], seed)
        logits = model(torch.tensor([prompt])).logits[0, -1].topk(2)
        if logits.indices[0] == FAVOURITES[0] == 0 and logits.values.diff() < -1:
            return prompt


def assert_rejected_and_uncounted(engine, model, drafts):
    """Returns the prompt, which stays cached."""
    prompt = block_and_one(model)
    engine.tokens([prompt], greedy(1))
    engine.on_workers(probe.take_steps)
    before = engine.counter(DRAFTED), engine.counter(DRAFTS)

    def first_output(llm):
        core = llm.llm_engine
        request = core.add_request("again", {"prompt_token_ids": prompt}, greedy())
        while not (outputs := core.step()):
            pass
        core.abort_request([request], internal=True)
        return list(outputs[0].outputs[0].token_ids)

    assert engine.call(first_output) == [0]
    assert engine.on_workers(probe.take_steps)[0][0][3] == [drafts + 1]
    assert (engine.counter(DRAFTED), engine.counter(DRAFTS)) == before
    return prompt
