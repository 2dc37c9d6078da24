"""The requests that every benchmark steps through. It runs under either plugin."""

import itertools
import random
import statistics
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

BATCHES = (1, 8, 32, 256)
SAMPLING = {
    "greedy": dict(temperature=0),
    "default": dict(temperature=0.6, top_k=20, top_p=0.95),  # Qwen3's generation_config.json.
}
PROMPT_TOKENS = 12
SETTLING_STEPS = 3
_RANDOM = random.Random(0)  # No prompt repeats, so none is found in the prefix cache.
_NAMES = map(str, itertools.count())


class Batch:
    """Requests in an in-process engine. Only its core is stepped: scheduler and worker."""

    def __init__(
        self,
        llm: Any,
        requests: int,
        sampling: str,
        max_tokens: int | None = None,
        prompt_tokens: int = PROMPT_TOKENS,
        lora_request: Any = None,
    ):
        from vllm import SamplingParams

        self._llm = llm
        self._engine = llm.llm_engine
        params = SamplingParams(
            **SAMPLING[sampling], ignore_eos=True, detokenize=False, max_tokens=max_tokens
        )
        prompts = (_RANDOM.choices(range(256), k=prompt_tokens) for _ in range(requests))
        self._ids = [
            self._engine.add_request(
                next(_NAMES), {"prompt_token_ids": prompt}, params, lora_request=lora_request
            )
            for prompt in prompts
        ]

    def step(self) -> list[Any]:
        return self._engine.engine_core.get_output().outputs

    def prefill(self) -> None:
        """Steps until every request has a token."""
        answered: set[str] = set()
        while len(answered) < len(self._ids):
            answered.update(output.request_id for output in self.step())

    def settle(self) -> None:
        self.prefill()
        for _ in range(SETTLING_STEPS):
            self.step()

    def decode(self) -> None:
        outputs = self.step()
        if len(outputs) != len(self._ids) or outputs[0].finished:
            raise RuntimeError(f"This step did not continue all {len(self._ids)} requests.")

    def join(self) -> None:
        """One step, in which these requests' prompts run beside any that are decoding."""
        self.step()
        if scheduler_of(self._llm).waiting:
            raise RuntimeError("This step left a prompt waiting.")

    def close(self) -> None:
        self._engine.abort_request(self._ids, internal=True)
        for _ in range(SETTLING_STEPS):
            self.step()


def scheduler_of(llm: Any) -> Any:
    return llm.llm_engine.engine_core.engine_core.scheduler


def runner_of(llm: Any) -> Any:
    (runner,) = llm.collective_rpc(lambda worker: worker.model_runner)
    return runner


@contextmanager
def watching(
    owner: Any, method: str, enter: Callable[[], object], leave: Callable[[Any], object]
) -> Iterator[None]:
    """Calls `enter` before each call of a method, and `leave` with its result."""
    original = getattr(owner, method)

    def watched(*args: Any, **kwargs: Any) -> Any:
        enter()
        result = original(*args, **kwargs)
        leave(result)
        return result

    with mock.patch.object(owner, method, watched):
        yield


def padding_of(batch: Any) -> int:
    return batch.num_tokens_after_padding - batch.num_tokens


def usual_layer(kernels: list[str], attention: tuple[str, ...]) -> list[str]:
    """The commonest run from one attention to the next. Layers that feed a draft have more."""
    starts = [i for i, name in enumerate(kernels) if name.startswith(attention)]
    layers = [tuple(kernels[a:b]) for a, b in itertools.pairwise(starts)]
    return list(statistics.mode(layers)) if layers else []
