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
from vllm_ascend.cli.tune.arguments import LISTENING, Arguments, take
from vllm_ascend.cli.tune.choice import Setting

# What `vllm bench serve` reports, by concurrency and repeat.
Runs = dict[int, list[dict[str, Any]]]
START_SECONDS = 3600  # The first start may download the weights.
# The kernel ends the server even if this process is killed.
SERVE = ["setpriv", "--pdeathsig", "TERM", "env", "VLLM_LOGGING_LEVEL=INFO", sys.executable]
SERVE += ["-m", "vllm.entrypoints.cli.main", "serve"]


class DidNotStart(RuntimeError):
    pass


class Bench:
    def __init__(self, arguments: Arguments, folder: Path, loads: list[int], repeats: int) -> None:
        self._arguments, self._loads, self._repeats = arguments, loads, repeats
        self._client = client = copy.copy(arguments.client)
        self.folder = folder
        if client.dataset_name:
            self._try_dataset()
        self.folder.mkdir(parents=True, exist_ok=True)
        if not client.dataset_name:  # vLLM's default is random tokens, which no draft predicts.
            chats = [{"conversations": [{"value": text}, {"value": ""}]} for text in PROMPTS]
            (prompts := self.folder / "prompts.json").write_text(json.dumps(chats))
            client.dataset_name, client.dataset_path = "sharegpt", str(prompts)
            client.output_len = client.output_len or 128
        if keys := arguments.api_keys or os.environ.get("VLLM_API_KEY", "").split():
            os.environ["OPENAI_API_KEY"] = keys[0]

    def _prompts(self, load: int) -> int:
        return max(self._client.num_prompts or max(4 * load, 8), load)

    def _try_dataset(self) -> None:
        """A server can take many minutes to start."""
        client = copy.copy(self._client)
        client.num_prompts = self._prompts(max(self._loads))
        options = {key: getattr(client, key) for key in ("tokenizer_mode", "trust_remote_code")}
        tokenizer = get_tokenizer(client.tokenizer or client.model, **options)
        try:
            get_samples(client, tokenizer)
        except Exception as error:
            dataset = f"{client.dataset_path or ''} as a {client.dataset_name} dataset".strip()
            raise ValueError(f"vLLM cannot read {dataset}: {error!r}") from error

    def measure(self, setting: Setting) -> Runs:
        stem = re.sub(r"\W+", "-", str(setting))
        # A concurrency's repeats are apart in time, so that their spread shows any drift.
        cases = [(load, repeat) for repeat in range(self._repeats) for load in self._loads]
        files = {case: self.folder / "{}.c{}.r{}.json".format(stem, *case) for case in cases}
        missing = [case for case in cases if not files[case].exists()]
        print(f"  {len(cases) - len(missing)} of {len(cases)} results are saved.", flush=True)
        log, warm = self.folder / f"{stem}.log", set()
        with self._server(setting, log) if missing else contextlib.nullcontext("") as url:
            for load, repeat in missing:
                result = self._run(url, load, repeat, warm_up=load not in warm)
                warm.add(load)
                (part := self.folder / "result.part").write_text(json.dumps(result, default=str))
                part.replace(files[load, repeat])
                rate = f"{result['output_throughput']:.1f} tokens/s"
                print(f"  Concurrency {load}, repeat {repeat + 1}: {rate}", flush=True)
        return {
            load: [json.loads(files[load, n].read_text()) for n in range(self._repeats)]
            for load in self._loads
        }

    @contextlib.contextmanager
    def _server(self, setting: Setting, log: Path) -> Iterator[str]:
        print(f"  Starting a server, which logs to {log}", flush=True)
        flags = take(self._arguments.serving(setting), LISTENING)[1]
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
        client.base_url, client.max_concurrency, client.save_detailed = url, load, True
        client.num_prompts = self._prompts(load)
        client.num_warmups = max(client.num_warmups, load * warm_up)
        # No run finds an earlier one's prompts in the prefix cache.
        client.extra_body = (client.extra_body or {}) | {"cache_salt": f"tune-{load}-{repeat}"}
        with (self.folder / "bench.log").open("a") as log, contextlib.redirect_stdout(log):
            result = vllm_bench.main(client)
        if result["failed"]:
            cause = next(filter(None, result["errors"]), "").strip().rpartition("\n")[2]
            raise RuntimeError(f"{result['failed']} requests failed. {cause}\nSee {self.folder}.")
        # Lists have an entry for each request, its text among them.
        return {k: v for k, v in result.items() if type(v) is not list or "position" in k}
