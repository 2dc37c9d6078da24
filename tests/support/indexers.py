"""The keys that an engine's indexers choose, and those that transformers' choose.

A choice has a row for each token, which lists the positions of its keys and then -1.
"""

import contextlib

import torch

from tests.support.engine import greedy
from tests.support.reference import random_prompts

# Each is several times an indexer's top-k, and too short to be found in the prefix cache.
PROMPTS = random_prompts([120] * 4, seed=11)


def _start_recording(worker):
    import torch_npu

    choose = worker.real_indexer = torch_npu.npu_lightning_indexer
    worker.seen_choices = []

    def recording(*args, **kwargs):
        result = choose(*args, **kwargs)
        worker.seen_choices.append(result[0].clone())
        return result

    torch_npu.npu_lightning_indexer = recording


def _stop_recording(worker):
    import torch_npu

    torch_npu.npu_lightning_indexer = worker.real_indexer
    return [choice[:, 0].cpu().numpy() for choice in worker.seen_choices]


def choices_in_prefill(engine, phases=1):
    """Maps each prompt, with its first new token, to each indexer's choice: the draft's is last.

    The engine must prefill outside graphs. DeepSeek-V4 sorts the operator's rows by their
    position modulo `phases`.
    """
    choices = {}
    for prompt in PROMPTS:
        engine.on_workers(_start_recording)
        # With a second token to come, so that the draft runs.
        (answer,) = engine.tokens([prompt], greedy(2), ranks=[0])
        recorded = engine.on_workers(_stop_recording)[0]
        rows = (torch.arange(len(prompt)) % phases).argsort(stable=True).argsort()
        choices[(*prompt, answer[0])] = [
            torch.tensor(choice)[rows] for choice in recorded if len(choice) == len(prompt)
        ]
    return choices


def choices_of(reference, context):
    """One pass of a reference's draft runs the target's indexers, and then any of its own."""
    choices = []

    def record(indexer, inputs, result):
        choice = result[0]
        if group_size := getattr(indexer, "index_kpool", None):  # The operator chooses groups.
            choice = choice[:, : indexer.index_topk : group_size] // group_size
        choices.append(choice)

    with contextlib.ExitStack() as hooks:
        for module in reference.modules():
            if type(module).__name__.endswith("Indexer"):
                hooks.enter_context(module.register_forward_hook(record))
        reference.draft.logits(reference, context, [0])
    return choices


def wrong_shares(choices, expected):
    """For each indexer, the share of the expected keys that it left out."""
    shares = []
    for chosen, wanted in zip(choices, expected, strict=True):
        assert (wanted[-1] >= 0).all() and wanted.max() >= 2 * wanted.shape[1], "None are dropped."
        is_key = wanted >= 0
        is_found = (wanted[:, :, None] == chosen[:, None]).any(-1)
        shares.append(((is_key & ~is_found).sum() / is_key.sum()).item())
    return shares
