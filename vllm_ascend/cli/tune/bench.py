"""Times one setting: a real `vllm serve` under `vllm bench serve`. Each result is a file."""

import contextlib
import copy
import json
import os
import re
import socket
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vllm.benchmarks import serve as vllm_bench
from vllm.benchmarks.datasets import get_samples
from vllm.benchmarks.sweep.server import ServerProcess
from vllm.tokenizers import get_tokenizer

from vllm_ascend.cli.check.drafts import PROMPTS
from vllm_ascend.cli.check.isolation import last_words
from vllm_ascend.cli.serve_arguments import take
from vllm_ascend.cli.tune.arguments import LISTENING, Arguments
from vllm_ascend.cli.tune.choice import OFF, Setting

# What `vllm bench serve` reports, by concurrency and repeat.
Runs = dict[int, list[dict[str, Any]]]
AGAIN = "no-speculation-after-"
START_SECONDS = 3600  # The first start may download the weights.
# The kernel ends the server even if this process is killed.
LAUNCHER = ["setpriv", "--pdeathsig", "TERM", "env", "VLLM_LOGGING_LEVEL=INFO"]
SERVE = [*LAUNCHER, sys.executable, "-m", "vllm.entrypoints.cli.main", "serve"]


class DidNotStart(RuntimeError):
    pass


class Bench:
    def __init__(self, arguments: Arguments, folder: Path, loads: list[int], repeats: int) -> None:
        client = copy.copy(arguments.client)
        self._arguments = arguments
        self._client = client
        self._loads = loads
        self._repeats = repeats
        self.folder = folder
        if client.dataset_name:
            self._try_dataset()
        self.folder.mkdir(parents=True, exist_ok=True)
        if not client.dataset_name:  # vLLM's default is random tokens, which no draft predicts.
            chats = [{"conversations": [{"value": text}, {"value": ""}]} for text in PROMPTS]
            prompts = self.folder / "prompts.json"
            prompts.write_text(json.dumps(chats))
            client.dataset_name = "sharegpt"
            client.dataset_path = str(prompts)
            client.output_len = client.output_len or 128
        if keys := arguments.api_keys or os.environ.get("VLLM_API_KEY", "").split():
            os.environ["OPENAI_API_KEY"] = keys[0]

    def _num_prompts(self, load: int) -> int:
        return max(self._client.num_prompts or max(4 * load, 8), load)

    def _try_dataset(self) -> None:
        """Finds a bad dataset now, since a server can take many minutes to start."""
        client = copy.copy(self._client)
        client.num_prompts = self._num_prompts(max(self._loads))
        tokenizer = get_tokenizer(
            client.tokenizer or client.model,
            tokenizer_mode=client.tokenizer_mode,
            trust_remote_code=client.trust_remote_code,
        )
        try:
            get_samples(client, tokenizer)
        except Exception as error:
            dataset = f"{client.dataset_path or ''} as a {client.dataset_name} dataset".strip()
            raise ValueError(f"vLLM cannot read {dataset}: {error!r}") from error

    def measure(self, setting: Setting) -> Runs:
        return self._measure(setting, stem=re.sub(r"\W+", "-", str(setting)).strip("-"))

    def measure_baseline_again(self) -> Runs:
        """A saved result serves only if nothing has been timed since, so its name holds a count."""
        saved = self.folder.glob("*.c*.r*.json")
        num_earlier = sum(not file.name.startswith(AGAIN) for file in saved)
        return self._measure(OFF, stem=f"{AGAIN}{num_earlier}")

    def _measure(self, setting: Setting, stem: str) -> Runs:
        # A concurrency's repeats are apart in time, so that their spread shows any drift.
        files = {
            (load, repeat): self.folder / f"{stem}.c{load}.r{repeat}.json"
            for repeat in range(self._repeats)
            for load in self._loads
        }
        missing = {case: file for case, file in files.items() if not file.exists()}
        print(f"  {len(files) - len(missing)} of {len(files)} results are saved.", flush=True)
        if missing:
            with self._server(setting, log=self.folder / f"{stem}.log") as url:
                self._save_runs(url, missing)
        return {
            load: [json.loads(files[load, repeat].read_text()) for repeat in range(self._repeats)]
            for load in self._loads
        }

    def _save_runs(self, url: str, files: dict[tuple[int, int], Path]) -> None:
        warmed_up: set[int] = set()
        for (load, repeat), file in files.items():
            result = self._run(url, load, repeat, warm_up=load not in warmed_up)
            warmed_up.add(load)
            # An interruption must not leave half a result under its final name.
            partial = self.folder / "result.part"
            partial.write_text(json.dumps(result, default=str))
            partial.replace(file)
            rate = f"{result['output_throughput']:.1f} tokens/s"
            print(f"  Concurrency {load}, repeat {repeat + 1}: {rate}", flush=True)

    @contextlib.contextmanager
    def _server(self, setting: Setting, log: Path) -> Iterator[str]:
        print(f"  Starting a server, which logs to {log}", flush=True)
        _, flags = take(self._arguments.serving(setting), LISTENING)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            address = "--host", "127.0.0.1", "--port", str(probe.getsockname()[1])
        server = ServerProcess([*SERVE, *flags, *address], [], show_stdout=False)
        with log.open("ab") as file:
            server.start(log=file, dev_mode=False)
        try:
            try:
                server.wait_until_ready(START_SECONDS)
            except (RuntimeError, TimeoutError) as error:
                raise DidNotStart(f"The server did not start.{last_words(str(log))}") from error
            yield server.server_address
        finally:
            server.stop(grace_period=60)  # So that the next finds the card's memory free.

    def _run(self, url: str, load: int, repeat: int, warm_up: bool) -> dict[str, Any]:
        client = copy.deepcopy(self._client)
        client.base_url = url
        client.max_concurrency = load
        client.save_detailed = True
        client.num_prompts = self._num_prompts(load)
        if warm_up:
            client.num_warmups = max(client.num_warmups, load)
        # No run finds an earlier one's prompts in the prefix cache.
        client.extra_body = (client.extra_body or {}) | {"cache_salt": f"tune-{load}-{repeat}"}
        with (self.folder / "bench.log").open("a") as log, contextlib.redirect_stdout(log):
            result = vllm_bench.main(client)
        if result["failed"]:
            cause = next(filter(None, result["errors"]), "").strip().rpartition("\n")[2]
            raise RuntimeError(f"{result['failed']} requests failed. {cause}\nSee {self.folder}.")
        # All lists but those by draft position have an entry for each request, such as its text.
        return {
            key: value
            for key, value in result.items()
            if not isinstance(value, list) or "position" in key
        }
