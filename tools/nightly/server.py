"""A real server on the loopback interface, for as long as a `with` block lasts."""

import contextlib
import os
import signal
import socket
import subprocess
import time
from collections.abc import Iterator
from typing import Any

import requests
from prometheus_client.parser import text_string_to_metric_families

from vllm_ascend.cli.demo import LOCAL


class Server:
    def __init__(self, port: int) -> None:
        self.url = f"http://127.0.0.1:{port}"

    def is_up(self) -> bool:
        with contextlib.suppress(requests.RequestException):
            return requests.get(f"{self.url}/health", timeout=5).ok
        return False

    def ask(self, question: str, max_tokens: int) -> str:
        body = {
            "messages": [{"role": "user", "content": question}],
            "temperature": 0,
            "max_tokens": max_tokens,
            "chat_template_kwargs": {"enable_thinking": False},
        }
        response = requests.post(f"{self.url}/v1/chat/completions", json=body, timeout=900)
        response.raise_for_status()
        return response.json()["choices"][0]["message"]["content"]

    def acceptance_length(self) -> float:
        """Tokens for each verification, over all ranks. It is 1 without speculation."""
        text = requests.get(f"{self.url}/metrics", timeout=60).text
        samples = [s for family in text_string_to_metric_families(text) for s in family.samples]
        accepted, drafts = (
            sum(s.value for s in samples if s.name == f"vllm:spec_decode_num_{name}_total")
            for name in ("accepted_tokens", "drafts")
        )
        return 1 + accepted / max(drafts, 1)


@contextlib.contextmanager
def serving(command: list[Any], timeout: float = 3600, **popen: Any) -> Iterator[Server]:
    """`command` is `vllm serve` or the demo. A first start may have weights to download."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    server, deadline = Server(port), time.monotonic() + timeout
    popen.setdefault("env", os.environ | LOCAL)
    address = ["--host", "127.0.0.1", "--port", str(port)]
    process = subprocess.Popen([*command, *address], start_new_session=True, **popen)
    try:
        while not server.is_up():
            if process.poll() is not None:
                raise RuntimeError(f"The server ended with status {process.returncode}.")
            if time.monotonic() > deadline:
                raise TimeoutError(f"The server did not start in {timeout} s.")
            time.sleep(1)
        yield server
    finally:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(60)  # So that the next server finds the card's memory free.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
