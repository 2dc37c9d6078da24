"""Whatever befalls a transfer, its request gets the right answer or a sentence."""

import asyncio
import contextlib
import functools
import logging
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from vllm import SamplingParams
from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams

from tests.support import hybrids, latent
from tests.support.checkpoints import EOS
from tests.support.disaggregation import (
    Pair,
    answers_in,
    ask,
    connector,
    finish,
    frees_its_blocks,
    mooncake_of,
    needs_mooncake,  # noqa: F401
    pair,
    prefill_on,
    start,
    watch_prompt_tokens,
)
from tests.support.engine import EXACT, greedy, shared_network
from tests.support.reference import assert_greedy, random_prompts

pytestmark = pytest.mark.usefixtures("needs_mooncake")
nightly = pytest.mark.nightly
LONG, OTHER, SHORT = random_prompts([300, 300, 9], seed=4)
PARAMS = greedy(6)
LEASE_SECONDS = 4
WRITE_SECONDS = 8
NOT_HELD = "The prefill server does not hold this request's KV cache."
LOST = "The KV cache did not arrive from the prefill server: "


class Servers(Pair):
    """A pair of which either can be killed and started again."""

    def __init__(self, checkpoints, stack):
        self.target = checkpoints.target("qwen3")
        self.model = checkpoints.models[self.target]
        self._speculation = checkpoints.speculation("dflash", self.target)
        self._stack = stack
        self._network = stack.enter_context(shared_network())
        self.prefill = self.start("kv_producer")
        self.decode = self.start("kv_consumer")

    def start(self, role, target=None, policy="fail", **options):
        extra = {"kv_lease_duration": LEASE_SECONDS}
        usual = dict(
            speculative_config=self._speculation,
            kv_transfer_config=connector(
                role, kv_connector_extra_config=extra, kv_load_failure_policy=policy
            ),
            env={"MC_TRANSFER_TIMEOUT": str(WRITE_SECONDS)},
            enforce_eager=True,
        )
        card = 0 if role == "kv_producer" else 1
        engine = start(target or self.target, role, self._network, card, **usual | options)
        return self._stack.enter_context(engine)

    def assert_well(self):
        assert frees_its_blocks(self.prefill) and frees_its_blocks(self.decode)
        assert_greedy(self.model, [LONG, SHORT], self.tokens([LONG, SHORT], PARAMS), EXACT)


@pytest.fixture(scope="module")
def servers(checkpoints):
    with contextlib.ExitStack() as stack:
        yield Servers(checkpoints, stack)


def stall_next_write(worker, folder):
    """Half of its bytes go out. The rest wait for a file named `go`."""
    backend = mooncake_of(worker).transfer_backend
    write = backend.transfer_sync_arrays

    def in_halves(peer, operation, sources, targets, lengths):
        backend.transfer_sync_arrays = write
        half = lengths // 2
        write(peer, operation, sources, targets, half)
        (folder / "half").touch()
        wait_for(folder / "go")
        result = write(peer, operation, sources + half, targets + half, lengths - half)
        (folder / result.state.name).touch()
        return result

    backend.transfer_sync_arrays = in_halves


def wait_for(file):
    deadline = time.monotonic() + 120
    while not file.exists():
        assert time.monotonic() < deadline, f"{file.name} never appeared"
        time.sleep(0.05)


@contextlib.contextmanager
def in_mid_transfer(servers, folder):
    """Yields the future of the request's outcome, and its kv_transfer_params."""
    servers.prefill.on_workers(functools.partial(stall_next_write, folder=folder))
    (transfer,) = prefill_on(servers.prefill, [OTHER])
    with ThreadPoolExecutor() as pool:
        outcome = pool.submit(lambda: ask(servers.decode, [OTHER], PARAMS, [transfer])[0])
        wait_for(folder / "half")
        yield outcome, transfer


def test_a_killed_prefill_server_and_its_successor(servers, tmp_path):
    with in_mid_transfer(servers, tmp_path) as (outcome, old):
        servers.prefill.close()
        assert outcome.result().startswith(f"{LOST}lost connection")
    assert frees_its_blocks(servers.decode)
    assert ask(servers.decode, [OTHER], PARAMS, [old])[0].startswith(f"{LOST}no bootstrap server")

    servers.prefill = servers.start("kv_producer")
    (new,) = prefill_on(servers.prefill, [LONG])
    assert new["remote_engine_id"] != old["remote_engine_id"]
    as_the_router_has_it = new | {"remote_engine_id": old["remote_engine_id"]}
    outputs = ask(servers.decode, [LONG], PARAMS, [as_the_router_has_it])
    assert_greedy(servers.model, [LONG], answers_in(outputs), EXACT)
    servers.assert_well()


@nightly
def test_a_prefill_server_that_restarts_between_requests(servers):
    servers.assert_well()
    (old,) = prefill_on(servers.prefill, [OTHER])
    servers.prefill.close()
    servers.prefill = servers.start("kv_producer")
    servers.assert_well()
    assert ask(servers.decode, [OTHER], PARAMS, [old])[0].startswith(NOT_HELD)


def test_a_killed_decode_server_and_its_successor(servers, tmp_path):
    with in_mid_transfer(servers, tmp_path) as (outcome, _):
        servers.decode.close()
        assert isinstance(outcome.exception(), EOFError | OSError)
    (tmp_path / "go").touch()
    wait_for(tmp_path / "FAILED")
    assert frees_its_blocks(servers.prefill)
    servers.decode = servers.start("kv_consumer")
    servers.assert_well()


def test_an_abort_in_mid_transfer_keeps_the_blocks_until_the_write_ends(servers, tmp_path):
    servers.prefill.on_workers(functools.partial(stall_next_write, folder=tmp_path))
    (transfer,) = prefill_on(servers.prefill, [OTHER])

    async def give_up(llm):
        request = asyncio.create_task(finish(llm, OTHER, PARAMS, transfer))
        await asyncio.to_thread(wait_for, tmp_path / "half")
        request.cancel()
        await asyncio.wait([request])

    servers.decode.call_async(give_up)
    assert not frees_its_blocks(servers.decode, seconds=1)
    (tmp_path / "go").touch()
    servers.assert_well()


@nightly
def test_a_frozen_prefill_server_cannot_write_into_another_requests_blocks(servers, tmp_path):
    with in_mid_transfer(servers, tmp_path) as (outcome, _):
        servers.prefill.send_signal(signal.SIGSTOP)
        frozen_at = time.monotonic()
        assert outcome.result().startswith(f"{LOST}lost connection")
        print(f"The error came after {time.monotonic() - frozen_at:.0f} s.")
    assert not frees_its_blocks(servers.decode, seconds=1)
    (tmp_path / "go").touch()
    servers.prefill.send_signal(signal.SIGCONT)
    wait_for(tmp_path / "COMPLETED")  # So the blocks were indeed written after the error.
    servers.assert_well()


@nightly
def test_a_write_that_times_out(servers, tmp_path):
    with in_mid_transfer(servers, tmp_path) as (outcome, _):
        servers.decode.send_signal(signal.SIGSTOP)
        (tmp_path / "go").touch()
        try:
            wait_for(tmp_path / "FAILED")
            assert frees_its_blocks(servers.prefill)
        finally:
            servers.decode.send_signal(signal.SIGCONT)
        assert outcome.result().startswith(LOST)
    servers.assert_well()


def test_a_lease_that_expires_and_a_transfer_that_is_claimed_twice(servers):
    def counts():
        expired = servers.prefill.counter("vllm:mooncake_num_kv_expired_reqs")
        return expired, servers.decode.counter("vllm:mooncake_num_failed_recvs")

    expired, failed = counts()
    late, twice = prefill_on(servers.prefill, [OTHER, SHORT])
    answers_in(ask(servers.decode, [SHORT], PARAMS, [twice]))
    assert frees_its_blocks(servers.prefill)
    for outcome in ask(servers.decode, [OTHER, SHORT], PARAMS, [late, twice]):
        assert outcome.startswith(NOT_HELD)
    servers.assert_well()
    assert counts() == (expired + 1, failed + 2)


def test_a_proxy_that_asks_the_decode_server_first(servers):
    """The prefill server then serves one request, and aborts the other."""
    (source,) = prefill_on(servers.prefill, [SHORT])
    transfers = [source | {"transfer_name": name} for name in ("served", "aborted")]
    served, aborted = ({"do_remote_decode": True, "transfer_id": n} for n in ("served", "aborted"))
    with ThreadPoolExecutor() as pool:
        outcomes = pool.submit(ask, servers.decode, [OTHER, SHORT], PARAMS, transfers)
        while servers.prefill.on_workers(lambda w: len(mooncake_of(w).reqs_need_send)) < [2]:
            assert not outcomes.done()
        ask(servers.prefill, [OTHER], greedy(1), [served])
        servers.prefill.call_async(
            lambda llm: llm.notify_kv_transfer_request_rejected("x", aborted)
        )
        output, sentence = outcomes.result()
    assert_greedy(servers.model, [OTHER], answers_in([output]), EXACT)
    assert sentence.startswith(NOT_HELD)
    servers.assert_well()


def test_another_prompts_cache_is_not_taken(servers):
    transfers = prefill_on(servers.prefill, [OTHER, SHORT])
    for outcome in ask(servers.decode, [OTHER[::-1], OTHER], PARAMS, transfers):
        assert "they made different tokens of this prompt" in outcome
    servers.assert_well()


def test_requests_for_the_other_role_are_refused(servers):
    (transfer,) = prefill_on(servers.prefill, [SHORT])
    (direct,) = ask(servers.decode, [SHORT], PARAMS, [None])
    assert direct.startswith("This is a decode server, and the request names no prefill server.")
    assert "swapped" in ask(servers.decode, [SHORT], PARAMS, [{"do_remote_decode": True}])[0]
    assert "swapped" in ask(servers.prefill, [SHORT], PARAMS, [transfer])[0]
    # After such a refusal, the API server sends the same parameters past every check.
    for engine in (servers.prefill, servers.decode):
        for params in (transfer, {"do_remote_prefill": True, "remote_engine_id": []}):
            engine.call_async(
                lambda llm, p: llm.notify_kv_transfer_request_rejected("x", p), params
            )
    servers.assert_well()


def test_no_sampling_setting_spoils_a_transfer(servers):
    """The prefill server's token would be a stop token, or fall outside the grammar."""
    servers.decode.on_workers(watch_prompt_tokens)
    cases = [
        (SHORT + [EOS], SamplingParams(temperature=0, max_tokens=4, min_tokens=1)),
        (SHORT, SamplingParams(max_tokens=4, stop_token_ids=[SHORT[-1], *range(127)], top_k=1)),
        (SHORT, SamplingParams(structured_outputs=StructuredOutputsParams(choice=["yes"]))),
    ]
    ends, stops, chooses = (servers.outputs([prompt], params)[0] for prompt, params in cases)
    assert ends.outputs[0].token_ids
    assert stops.outputs[0].finish_reason == "stop"
    assert chooses.outputs[0].text == "yes"

    several = greedy(4, output_kind=RequestOutputKind.FINAL_ONLY)
    several.n, several.temperature, several.top_k = 3, 1.0, 1
    (output,) = servers.outputs([OTHER], several)
    assert len(output.outputs) == 3 and len({tuple(o.token_ids) for o in output.outputs}) == 1

    # A proxy that forgets to lower max_tokens would have the prefill server add a block.
    full = LONG[:256]
    (held,) = ask(servers.prefill, [full], greedy(8), [{"do_remote_decode": True}])
    answers = answers_in(ask(servers.decode, [full], PARAMS, [held.kv_transfer_params]))
    assert_greedy(servers.model, [full], answers, EXACT)
    assert servers.decode.on_workers(lambda worker: worker.prompt_tokens_left) == [[1] * 7]

    (scored,) = servers.outputs([SHORT], greedy(2, prompt_logprobs=1))
    assert len(scored.prompt_logprobs) == len(SHORT)
    servers.assert_well()


def other_weights(checkpoints):
    return dict(target=checkpoints.target("qwen3", seed=2))


def other_draft(checkpoints):
    target = checkpoints.target("qwen3")
    return dict(speculative_config=checkpoints.speculation("eagle3", target))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        pytest.param(
            lambda _: dict(tensor_parallel_size=2),
            "number of KV heads on a rank is 2 on the prefill server and 1 on the decode server",
            marks=nightly,
        ),
        pytest.param(lambda _: dict(dtype="float16"), "model's dtype is", marks=nightly),
        (other_weights, "model's weights is"),
        pytest.param(
            other_draft, "draft is dflash on the prefill server and eagle3", marks=nightly
        ),
        pytest.param(
            lambda _: dict(speculative_config=None), "and none on the decode", marks=nightly
        ),
    ],
    ids=["heads", "dtype", "weights", "draft", "no-draft"],
)
def test_a_decode_server_that_does_not_match(checkpoints, servers, change, words):
    with servers.start("kv_consumer", **change(checkpoints)) as stranger:
        for _ in range(2):  # A refused layout must not be remembered as an accepted one.
            (outcome,) = Pair(servers.prefill, stranger).outputs([LONG], PARAMS)
            assert outcome.startswith("The servers do not match: the ") and words in outcome
        assert frees_its_blocks(stranger)
    servers.assert_well()


@nightly
@pytest.mark.parametrize(
    ("family", "words"),
    [("hybrid", "ranks that share a recurrent state is 2"), ("v3", "draft's KV heads on a rank")],
)
def test_other_caches_that_unequal_ranks_would_cut(checkpoints, family, words):
    if family == "hybrid":
        target, speculation = hybrids.write(checkpoints), None
    else:
        target = latent.write(checkpoints, family)
        speculation = checkpoints.speculation("dflash", target)
    options = dict(speculative_config=speculation, enforce_eager=True)
    with pair(target, prefill=dict(tensor_parallel_size=2), **options) as servers:
        (source,) = prefill_on(servers.prefill, [LONG])
        assert words in ask(servers.decode, [LONG], PARAMS, [source])[0]
        assert frees_its_blocks(servers.prefill)
        # Nor does a pull that comes first leave the blocks to their lease, of a minute.
        with ThreadPoolExecutor() as pool:
            early = source | {"transfer_name": "early"}
            outcomes = pool.submit(ask, servers.decode, [LONG], PARAMS, [early])
            while not all(servers.prefill.on_workers(lambda w: len(mooncake_of(w).reqs_need_send))):
                assert not outcomes.done()
            late = {"do_remote_decode": True, "transfer_id": "early"}
            ask(servers.prefill, [LONG], greedy(1), [late])
            assert words in outcomes.result()[0]
        assert frees_its_blocks(servers.prefill) and frees_its_blocks(servers.decode)


@nightly
def test_a_decode_server_that_is_told_to_recompute(servers):
    (late,) = prefill_on(servers.prefill, [LONG])
    with servers.start("kv_consumer", policy="recompute") as decode:
        assert frees_its_blocks(servers.prefill)
        outputs = ask(decode, [LONG], PARAMS, [late])
        assert_greedy(servers.model, [LONG], answers_in(outputs), EXACT)
        assert frees_its_blocks(decode)


@nightly
def test_a_decode_server_says_when_it_prefills_what_it_has_preempted(servers, tmp_path):
    """Each request arrives in one block and grows into a second. There are three."""
    prompts = random_prompts([120, 121], seed=5)
    log = tmp_path / "log"
    with servers.start("kv_consumer", num_gpu_blocks_override=4, max_model_len=256) as decode:
        # One rank's worker is in the scheduler's process.
        decode.on_workers(lambda _: logging.getLogger("vllm").addHandler(logging.FileHandler(log)))
        answers = Pair(servers.prefill, decode).tokens(prompts, greedy(24))
        assert decode.counter("vllm:num_preemptions")
        assert frees_its_blocks(decode)
    assert_greedy(servers.model, prompts, answers, EXACT)
    assert "prefills the requests that it preempts" in log.read_text()


def fail_some_writes(worker):
    """Mooncake refuses an address that the decode server has not registered."""
    backend = mooncake_of(worker).transfer_backend
    write = backend.transfer_sync_arrays
    generator = random.Random(0)

    def unreliable(peer, operation, sources, targets, lengths):
        if generator.random() < 0.05:
            targets = targets * 0
        return write(peer, operation, sources, targets, lengths)

    backend.transfer_sync_arrays = unreliable


async def decode_some(llm, requests):
    """Each is a prompt, its kv_transfer_params, and the seconds after which its client leaves."""

    async def one(prompt, transfer, patience):
        request = asyncio.create_task(finish(llm, prompt, greedy(2), transfer))
        await asyncio.wait([request], timeout=patience)
        return None if request.cancel() else request.result()

    return await asyncio.gather(*(one(*request) for request in requests))


def usage(worker):
    mooncake = mooncake_of(worker)
    records = len(mooncake.reqs_need_send) + len(mooncake._tasks) + len(mooncake._failures)
    process = psutil.Process()
    return torch.npu.memory_allocated(), process.memory_info().rss, process.num_fds(), records


@nightly
def test_memory_is_flat_over_a_thousand_requests_with_faults(checkpoints):
    generator = random.Random(0)
    outcomes = {"answered": 0, "failed": 0, "left": 0}
    history = []
    with contextlib.ExitStack() as stack:
        servers = Servers(checkpoints, stack)
        servers.prefill.on_workers(fail_some_writes)
        for batch in range(40):
            prompts = random_prompts(generator.choices([3, 20, 130], [5, 5, 1], k=25), seed=batch)
            requests = []
            for prompt, transfer in zip(prompts, prefill_on(servers.prefill, prompts), strict=True):
                fault = generator.choices(["none", "unclaimed", "prompt", "abort"], [16, 1, 1, 2])
                if fault == ["unclaimed"]:
                    outcomes["left"] += 1
                    continue
                patience = generator.uniform(0, 0.1) if fault == ["abort"] else None
                requests.append(
                    (prompt + [1] if fault == ["prompt"] else prompt, transfer, patience)
                )
            outputs = servers.decode.call_async(decode_some, requests)
            answered = [output for output in outputs if output and not isinstance(output, str)]
            outcomes["answered"] += len(answered)
            outcomes["left"] += outputs.count(None)
            for sentence in (output for output in outputs if isinstance(output, str)):
                assert sentence.startswith((LOST, NOT_HELD, "The servers do not match"))
                outcomes["failed"] += 1
            asked = [output.prompt_token_ids for output in answered]
            if answered:
                assert_greedy(servers.model, asked, answers_in(answered), EXACT)
            if batch % 10 == 9:
                assert frees_its_blocks(servers.prefill) and frees_its_blocks(servers.decode)
                history.append(servers.prefill.on_workers(usage) + servers.decode.on_workers(usage))
    print(outcomes, "Device bytes, host bytes, files and records:", *history, sep="\n")
    assert sum(outcomes.values()) == 1000 and min(outcomes.values()) > 20
    for early, late in zip(history[0], history[-1], strict=True):
        device, host, files, records = (b - a for a, b in zip(early, late, strict=True))
        assert device < 1 << 20 and host < 16 << 20 and files < 16 and records == late[3] == 0
