"""A prefill and a decode engine on Mooncake, in a network of their own. The test is their proxy."""

import asyncio
import contextlib
import subprocess
import sys
import time
import uuid
from collections import Counter
from dataclasses import dataclass

import pytest

from tests.support import probe
from tests.support.engine import EXACT, Engine, greedy, shared_network
from tests.support.reference import Answer, assert_same_drafts, tolerance

# vLLM's options for a prefill server's speculative_config.
NO_VERIFYING = {"prefill_skip_draft_verification": True}
ONLY_CONTEXT = {"prefill_context_kv_only": True}
SMALL = dict(
    max_num_seqs=4,
    max_model_len=768,
    max_num_batched_tokens=256,
    compilation_config={"prefill_cudagraph_capture_token_sizes": [16]},
)


@pytest.fixture(scope="session")
def needs_mooncake():
    loading = subprocess.run([sys.executable, "-c", "import mooncake.engine"], capture_output=True)
    if loading.returncode:
        pytest.skip(f"needs Mooncake: {loading.stderr.decode().splitlines()[-1]}")


def connector(role, **settings):
    return {"kv_connector": "MooncakeConnector", "kv_role": role} | settings


def start(target, role, network, card=0, **options):
    """An engine of either role. On a machine with cards it takes those from `card` on."""
    options = SMALL | dict(asynchronous=True, kv_transfer_config=connector(role)) | options
    if not EXACT:
        cards = ",".join(map(str, range(card, card + num_ranks(options))))
        options["env"] = {"ASCEND_RT_VISIBLE_DEVICES": cards} | options.get("env", {})
    return Engine(target, network=network, **options)


def num_ranks(options):
    size = 1
    for kind in ("tensor", "pipeline", "data"):
        size *= options.get(f"{kind}_parallel_size", 1)
    return size


async def finish(llm, prompt, params, transfer, rank=None, request_id=None, **options):
    """The last output, or the sentence that a client would get."""
    from vllm.exceptions import VLLMError

    params = params.clone()
    params.extra_args = {"kv_transfer_params": transfer} if transfer else None
    if isinstance(prompt, list):
        prompt = {"prompt_token_ids": prompt}
    try:
        stream = llm.generate(
            prompt, params, request_id or uuid.uuid4().hex, data_parallel_rank=rank, **options
        )
        async with asyncio.timeout(90):
            return [output async for output in stream][-1]
    except VLLMError as error:
        return str(error)


def ask(engine, prompts, params, transfers, ranks=None):
    """All at once. Returns what `finish` does for each."""

    async def all_of(llm):
        requests = zip(prompts, transfers, ranks or [None] * len(prompts), strict=True)
        return await asyncio.gather(
            *(finish(llm, prompt, params, transfer, rank) for prompt, transfer, rank in requests)
        )

    return engine.call_async(all_of)


def prefill_on(engine, prompts, params=None, ranks=None):
    """Returns each request's kv_transfer_params for the decode server."""
    params = (params or greedy()).clone()
    params.max_tokens = 1
    outputs = ask(engine, prompts, params, [{"do_remote_decode": True}] * len(prompts), ranks)
    errors = [output for output in outputs if isinstance(output, str)]
    assert not errors, errors
    return [output.kv_transfer_params for output in outputs]


def answers_in(outputs):
    errors = [output for output in outputs if isinstance(output, str)]
    assert not errors, errors
    return list(map(Answer.of_output, outputs))


def frees_its_blocks(engine, seconds=30):
    """vLLM clears the prefix cache only when no block is held."""
    deadline = time.monotonic() + seconds
    while not engine.call_async(lambda llm: llm.reset_prefix_cache()):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.25)
    return True


def mooncake_of(worker):
    from vllm.distributed.kv_transfer import get_kv_transfer_group

    group = get_kv_transfer_group()
    children = getattr(group, "_connectors", [group])
    (ours,) = (child for child in children if type(child).__name__ == "MooncakeConnector")
    return ours.connector_worker


def watch_writes(worker):
    """Counts the bytes that the worker gives to Mooncake."""
    backend = mooncake_of(worker).transfer_backend
    write = backend.transfer_sync_arrays
    worker.bytes_written = []

    def counting(peer, operation, sources, targets, lengths):
        worker.bytes_written.append(int(lengths.sum()))
        return write(peer, operation, sources, targets, lengths)

    backend.transfer_sync_arrays = counting


def bytes_of_prompts(worker, lengths):
    """Of this worker's blocks that hold prompts of these lengths, or their latest state."""
    from vllm.utils.math_utils import cdiv
    from vllm.v1.core.kv_cache_utils import is_mamba_group

    total = 0
    for group in worker.model_runner.kv_cache_config.kv_cache_groups:
        block_bytes = sum(spec.page_size_bytes for spec in group.kv_cache_specs.values())
        for length in lengths:
            num_blocks = cdiv(length, group.block_size)
            if is_mamba_group(group):
                num_blocks = 1
            elif reach := group.sliding_window_reach:
                num_blocks -= max(length - 1 - reach, 0) // group.block_size
            total += num_blocks * block_bytes
    return total


def watch_prompt_tokens(worker):
    """Records how many tokens of its prompt each new request has yet to compute."""
    runner = worker.model_runner
    add_requests = runner.add_requests
    worker.prompt_tokens_left = []

    def watched(scheduled):
        for request in scheduled.scheduled_new_reqs:
            left = len(request.prefill_token_ids) - request.num_computed_tokens
            worker.prompt_tokens_left.append(left)
        add_requests(scheduled)

    runner.add_requests = watched


@dataclass
class Pair:
    prefill: Engine
    decode: Engine

    def outputs(self, prompts, params=None, prefill_ranks=None, decode_ranks=None):
        transfers = prefill_on(self.prefill, prompts, params, prefill_ranks)
        return ask(self.decode, prompts, params or greedy(), transfers, decode_ranks)

    def tokens(self, *args, **kwargs):
        return answers_in(self.outputs(*args, **kwargs))


@contextlib.contextmanager
def pair(target, prefill=None, decode=None, **options):
    """`options` are for both engines. `prefill` and `decode` hold each one's own."""
    prefill = options | (prefill or {})
    decode = options | (decode or {})
    with (
        shared_network() as network,
        start(target, "kv_producer", network, **prefill) as first,
        start(target, "kv_consumer", network, num_ranks(prefill), **decode) as second,
    ):
        yield Pair(first, second)


def run_alone(engine, prompts, params):
    """The answers and drafts of an engine that does both. A prefill server can, if it drafts."""
    engine.watch()
    outputs = engine.generate(prompts, params)
    whole = [tuple(output.prompt_token_ids) for output in outputs]
    drafts = {}
    for context, draft in engine.drafts().items():
        # It also drafts after each chunk of a prompt, for nobody.
        if any(context[: len(prompt)] == prompt != context for prompt in whole):
            drafts[context] = draft
    return answers_in(outputs), drafts


def assert_as_one_engine(servers, prompts, params, expected, reads=1, exact=EXACT, **ranks):
    """Holds a fresh pair to what `run_alone` gave, and returns its answers.

    `reads` is how often a step of one engine waits for the device.
    """
    prefill, decode = servers.prefill, servers.decode
    assert frees_its_blocks(prefill)
    prefill.on_workers(probe.poison_cache)
    prefill.on_workers(watch_writes)
    decode.watch()
    decode.on_workers(probe.watch_dispatch)
    decode.on_workers(watch_prompt_tokens)
    if EXACT:
        decode.on_workers(probe.watch_step_costs)
    outputs = servers.outputs(prompts, params, **ranks)
    answers = answers_in(outputs)

    expected_answers, expected_drafts = expected
    if exact:
        assert answers == expected_answers
    for answer, alone in zip(answers, expected_answers, strict=True):
        assert_close(answer, alone, exact)
    if expected_drafts:
        # Each step's drafts are keyed by what has been accepted before it.
        assert_same_drafts(decode.drafts(), expected_drafts, exact)

    left = decode.on_workers(lambda worker: worker.prompt_tokens_left)
    lengths = [len(output.prompt_token_ids) for output in outputs]
    # One token, or one for each of MTP's modules.
    due = decode.call(lambda llm: llm.vllm_config.num_reprefillable_tokens) + 1
    assert {tokens for rank in left for tokens in rank} == {min(due, length) for length in lengths}
    steps = [step for rank in decode.on_workers(probe.take_steps) for step in rank]
    modes = Counter(mode for mode, *_ in steps)
    assert modes["FULL"] and not modes["NONE"], steps
    if EXACT:
        num_reads = sum(decode.on_workers(probe.reads_in_steps))
        print(f"Reads: {num_reads} in {len(steps)} steps")
        assert num_reads <= reads * len(steps)
    needed = decode.on_workers(lambda worker: bytes_of_prompts(worker, lengths))
    replicas = decode.call(lambda llm: llm.vllm_config.parallel_config.data_parallel_size)
    written = sum(prefill.on_workers(lambda worker: sum(worker.bytes_written)))
    ratio = written / (sum(needed) / replicas)
    print(f"Bytes sent over the prompts' blocks: {ratio:.3f}. Steps: {dict(modes)}")
    assert 0 < ratio <= 1.01
    assert frees_its_blocks(prefill) and frees_its_blocks(decode)
    return answers


def assert_close(answer, expected, exact):
    """The log-probabilities, for as long as the tokens agree. In 16 bits they may part."""
    for index, token in enumerate(answer):
        top, expected_top = answer.logprobs[index], expected.logprobs[index]
        for shared in top.keys() & expected_top.keys():
            assert abs(top[shared] - expected_top[shared]) < tolerance(exact)
        if token != expected[index]:
            break
