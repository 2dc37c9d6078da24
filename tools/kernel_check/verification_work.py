"""The work to verify one request's drafts and draw its next token, at Qwen3's vocabulary."""

from collections import Counter
from collections.abc import Callable, Iterator
from types import SimpleNamespace

import torch

from tools.kernel_check import hivm
from tools.kernel_check.compiler import compile_launch
from tools.kernel_check.execution import ComputingCore
from tools.kernel_check.launches import intercepted

VOCAB = 151_936
DRAFTS = 8
ACCEPTED = (0, 3, 7, 8)
# A sampler's logits, their dtype, and whether the drafts were sampled too. Qwen3's top-k keeps 20
# tokens. Top-p is taken to keep them all, and no two are near, which is our worst case.
SAMPLING = {
    "greedy": (0.0, torch.bfloat16, VOCAB, False),
    "top-k 20": (0.6, torch.float32, 20, False),
    "no filter": (0.6, torch.float32, VOCAB, False),
    "top-k 20, sampled drafts": (0.6, torch.float32, 20, True),
}


def _request(sampling: str, accepted: int) -> tuple[tuple, list[int]]:
    """The arguments of `rejection_sample`, and the drafts that it must accept."""
    temperature, dtype, kept, drafts_are_sampled = SAMPLING[sampling]
    rows = DRAFTS + 1
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(rows, VOCAB, generator=generator)
    logits = torch.full_like(noise, -torch.inf)
    tokens = torch.arange(kept) * (VOCAB // kept)
    logits[:, tokens] = noise[:, tokens]
    likely = tokens[torch.randint(1, kept, (rows,), generator=generator)]
    logits[range(rows), likely] = 40.0
    drafts = likely.where(torch.arange(rows) != accepted, 0)
    cache = None
    if drafts_are_sampled:
        noise[range(rows), drafts] = 40.0
        cache = SimpleNamespace(values=noise[None, :DRAFTS].bfloat16(), row_mapping=None)

    def padded(values: torch.Tensor) -> torch.Tensor:
        """vLLM's kernels, which the official plugin runs as they are, read one element too far."""
        return torch.cat([values, values[:1]])[:-1]

    steps = torch.arange(rows)
    state = torch.zeros(1, dtype=torch.int64)
    arguments = (
        logits.to(dtype),
        cache,
        padded(drafts.roll(1).int()),
        torch.tensor([0, rows]).int(),
        steps,
        state,
        state.repeat(rows),
        padded(steps.int()),
        torch.tensor([temperature]),
        state + 7,
        DRAFTS,
    )
    return arguments, likely[: accepted + 1].tolist()


def measure(rejection_sample: Callable, cores: int) -> Iterator[tuple[str, int, Counter[str]]]:
    """Runs the compiled kernels on each case, and insists on the right tokens."""
    compiled = {}
    for sampling in SAMPLING:
        for accepted in ACCEPTED:
            arguments, expected = _request(sampling, accepted)
            with intercepted() as launches:
                sampled, count = rejection_sample(*arguments)
            work = Counter(launches=len(launches))
            for launch in launches:
                if launch.key not in compiled:
                    compiled[launch.key] = compile_launch(launch, "A2")
                if error := compiled[launch.key].error:
                    raise RuntimeError(f"{launch.name}: {error}")
                work += hivm.executed_work(launch, compiled[launch.key].hivm, cores, ComputingCore)
            if (tokens := sampled[0, : count.item()].tolist()) != expected:
                raise RuntimeError(f"{sampling}: the kernels gave {tokens}, not {expected}")
            yield sampling, accepted, work
