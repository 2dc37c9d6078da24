"""No kernel compiles once an engine is ready: on a card each would stall it for a second or two."""

import pytest
import torch
from vllm import SamplingParams
from vllm.sampling_params import StructuredOutputsParams

from tests.support.checkpoints import END_THINK, THINK
from tests.support.engine import Engine
from tests.support.reference import random_prompts

OPTIONS = [
    {},
    dict(temperature=0),
    dict(temperature=0.7),
    dict(top_k=5),
    dict(top_p=0.5),
    dict(min_p=0.1, seed=1),
    dict(repetition_penalty=1.3),
    dict(temperature=0, frequency_penalty=0.4, presence_penalty=0.7),
    dict(logit_bias={7: 2.0}),
    dict(allowed_token_ids=[7, 65]),
    dict(bad_words=["b", "aa"]),
    dict(min_tokens=2),
    dict(min_tokens=2, structured_outputs=StructuredOutputsParams(choice=["yes", "no"])),
    dict(temperature=0, structured_outputs=StructuredOutputsParams(regex="[a-f]{9}")),
    dict(thinking_token_budget=1),
    dict(logprob_token_ids=[1, 2, 3]),
    *(dict(logprobs=count, prompt_logprobs=count) for count in (0, 1, 15, 20)),
]


def launch_a_new_variant(worker):
    from vllm_ascend.kernels.layers.rotary import rotate

    rows, table = (torch.ones(1, size, device=worker.device) for size in (7 * 64, 64))
    rotate(torch.arange(1, device=worker.device), rows, None, table, 64, True)


@pytest.mark.parametrize(
    "kind",
    [
        None,
        "dflash",
        *(
            pytest.param(kind, marks=pytest.mark.nightly)
            for kind in ("dflash2", "dspark", "eagle3", "ngram")
        ),
    ],
)
def test_no_option_or_batch_size_compiles_a_kernel(checkpoints, kind):
    target = checkpoints.target()
    params = [SamplingParams(max_tokens=5, ignore_eos=True, **options) for options in OPTIONS]
    prompts = [[*prompt, THINK, END_THINK] for prompt in random_prompts(range(1, 18))]
    # bf16, so that logits reach the samplers in two dtypes, as they do on a card.
    with Engine(
        target,
        dtype="bfloat16",
        speculative_config=kind and checkpoints.speculation(kind, target),
        max_num_seqs=20,
        reasoning_parser="qwen3",
        jit_monitor_mode="error",
    ) as engine:
        for each in params:
            assert all(engine.tokens(prompts[:1], each))
        for count in range(1, 18):
            assert all(engine.tokens(prompts[:count], (params * 2)[count : 2 * count]))
        with pytest.raises(RuntimeError, match="compilation during inference: rotary_kernel"):
            engine.on_workers(launch_a_new_variant)
