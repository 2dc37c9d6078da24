"""What the example manifest relies on, on real servers."""

import json
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from tests.support.production import PROBES, SHUTDOWN, assert_probes_pass, samples_of, status_of
from tools.server import serve

pytestmark = pytest.mark.nightly
TOKENS = 400


def start(checkpoints, *flags):
    target = checkpoints.target("qwen3")
    speculation = json.dumps(checkpoints.speculation("dflash", target))
    small = ("--max-num-seqs", "2", "--max-model-len", "512", "--kv-cache-memory-bytes", "64M")
    return serve(target, "--speculative-config", speculation, *small, *flags)


def stream(server, after_first=lambda: None):
    """How many tokens arrived, and why the stream finished."""
    body = dict(prompt="Hi", max_tokens=TOKENS, ignore_eos=True, stream=True, return_token_ids=True)
    tokens, reason = 0, None
    try:
        with httpx.stream("POST", f"{server.url}/v1/completions", json=body, timeout=300) as reply:
            for line in filter(lambda line: line.startswith('data: {"id'), reply.iter_lines()):
                (choice,) = json.loads(line.removeprefix("data: "))["choices"]
                if not tokens:
                    after_first()
                tokens, reason = tokens + len(choice["token_ids"]), choice["finish_reason"]
    except httpx.TransportError:
        pass
    return tokens, reason


@pytest.mark.parametrize(
    ("flags", "process"), [((), "EngineCore"), (("--tensor-parallel-size", "2"), "Worker_TP1")]
)
def test_the_probes_see_a_hang_and_sigterm_lets_streams_finish(checkpoints, flags, process):
    with start(checkpoints, *SHUTDOWN, *flags) as server, ThreadPoolExecutor(1) as pool:
        family = psutil.Process(server.process.pid).children(recursive=True)
        (victim,) = (each for each in family if process in "".join(each.cmdline()))
        assert_probes_pass(server)
        counted = [s for s in samples_of(server) if s.name == "vllm:ascend_steps_total"]
        assert counted and not any(sample.value for sample in counted)  # A probe is no step.

        def hang():
            victim.suspend()
            try:
                return status_of(PROBES[-1], server), httpx.get(f"{server.url}/health").status_code
            finally:
                victim.resume()

        assert hang() == (503, 200)
        assert_probes_pass(server)
        busy = []
        assert stream(server, lambda: busy.append(hang())) == (TOKENS, "length")
        assert busy == [(503, 200)]
        answer = pool.submit(stream, server)
        while not answer.done():  # Probes neither fail nor harm while requests run.
            assert_probes_pass(server)
        assert answer.result() == (TOKENS, "length")

        assert stream(server, server.process.terminate) == (TOKENS, "length")
        assert server.process.wait(120) == 0
        assert psutil.wait_procs(family, timeout=60)[1] == []


def test_sigterm_breaks_streams_without_the_flag(checkpoints):
    with start(checkpoints) as server:
        tokens, reason = stream(server, server.process.terminate)
        assert 0 < tokens < TOKENS and reason != "length"


def test_two_api_servers_share_the_series_but_do_not_drain(checkpoints):
    """When they do, the manifest no longer needs --api-server-count."""
    with start(checkpoints, *SHUTDOWN, "--api-server-count", "2") as server:
        assert stream(server) == (TOKENS, "length")
        metrics = server.metrics()
        assert metrics["vllm:ascend_admitted_requests"] == 2
        assert metrics["vllm:ascend_steps_total"] > TOKENS / 4
        assert stream(server, server.process.terminate)[1] != "length"
