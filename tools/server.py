"""Runs a real server on the loopback for as long as a `with` block lasts."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
from prometheus_client.parser import text_string_to_metric_families

from vllm_ascend.cli.demo import LOCAL

BIN = Path(sys.executable).parent


@dataclass
class Server:
    url: str
    process: subprocess.Popen[bytes]
    log_file: Path

    @property
    def log(self) -> str:
        return self.log_file.read_text(errors="replace")

    def metrics(self) -> Counter[str]:
        """Each metric, summed over its labels."""
        totals: Counter[str] = Counter()
        text = httpx.get(f"{self.url}/metrics", timeout=60).text
        for family in text_string_to_metric_families(text):
            for sample in family.samples:
                totals[sample.name] += sample.value
        return totals

    def acceptance_length(self) -> float:
        """Tokens for each verification, over all ranks. It is 1 without speculation."""
        metrics = self.metrics()
        accepted = metrics["vllm:spec_decode_num_accepted_tokens_total"]
        return 1 + accepted / max(metrics["vllm:spec_decode_num_drafts_total"], 1)

    def ask(self, question: str | list[dict[str, Any]], max_tokens: int) -> dict[str, Any]:
        """The choice of a greedy chat completion, with its log-probabilities.

        A question is text, or the parts of a message.
        """
        body = {
            "messages": [{"role": "user", "content": question}],
            "temperature": 0,
            "max_tokens": max_tokens,
            "logprobs": True,
            "top_logprobs": 5,
            "return_tokens_as_token_ids": True,
            "chat_template_kwargs": {"enable_thinking": False},
        }
        response = httpx.post(f"{self.url}/v1/chat/completions", json=body, timeout=900)
        return response.raise_for_status().json()["choices"][0]

    def wait_until_ready(self, seconds: float, path: str = "/health") -> None:
        deadline = time.monotonic() + seconds
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(httpx.TransportError):
                if httpx.get(f"{self.url}{path}").is_success:
                    return
            time.sleep(0.5)
        raise RuntimeError("The server did not start.")


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextlib.contextmanager
def launch(
    *command: str, url: str = "", env: dict[str, str] | None = None, cwd: Path | None = None
) -> Iterator[Server]:
    """Starts `command`, and ends it and its children afterwards."""
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(
            command,
            env=(os.environ if env is None else env) | LOCAL,
            cwd=cwd,
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        server = Server(url, process, Path(log.name))
        try:
            yield server
        except Exception as error:
            error.add_note(f"The server's log ends:\n{server.log[-8000:]}")
            raise
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(60)  # So that the next server finds the card's memory free.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


@contextlib.contextmanager
def serve(
    *arguments: str,
    program: tuple[str | Path, str] = ("vllm", "serve"),
    start_seconds: float = 1800,
    **options: Any,
) -> Iterator[Server]:
    port = str(free_port())
    command = (str(BIN / program[0]), program[1], *arguments, "--host", "127.0.0.1", "--port", port)
    with launch(*command, url=f"http://127.0.0.1:{port}", **options) as server:
        server.wait_until_ready(start_seconds)
        yield server
