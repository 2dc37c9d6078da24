"""The benchmark on a card: `vllm bench serve`, without speculation and then with it."""

import json
import subprocess
import sys
from pathlib import Path

from tools.fit_draft.prompts import HELD_OUT
from tools.server import serve


def run(
    output: Path, model: str, speculation: str, batches: list[int], serve_arguments: list[str]
) -> None:
    prompts = output / "prompts.json"  # In ShareGPT's format, which vLLM reads without pandas.
    chats = [{"conversations": [{"value": prompt}, {"value": ""}]} for prompt in HELD_OUT]
    prompts.write_text(json.dumps(chats))
    lines = [f"{'speculation':<12}{'requests':>9}{'tokens/s':>10}{'ms/token':>10}"]
    for name, extra in (("off", []), ("on", ["--speculative-config", speculation])):
        with serve(model, *serve_arguments, *extra) as server:
            for requests in batches:
                result = output / f"serve-{name}-{requests}.json"
                subprocess.run(
                    [
                        *(sys.executable, "-m", "vllm.entrypoints.cli.main", "bench", "serve"),
                        *("--base-url", server.url, "--model", model, "--temperature", "0"),
                        *("--backend", "openai-chat", "--endpoint", "/v1/chat/completions"),
                        *("--dataset-name", "sharegpt", "--dataset-path", str(prompts)),
                        *("--sharegpt-output-len", "128", "--max-concurrency", str(requests)),
                        *("--num-prompts", str(4 * requests)),
                        *("--save-result", "--result-filename", str(result)),
                    ],
                    check=True,
                )
                figures = json.loads(result.read_text())
                if figures["failed"]:
                    raise RuntimeError(f"{figures['failed']} requests failed: see {result}.")
                rate, latency = figures["output_throughput"], figures["mean_tpot_ms"]
                lines.append(f"{name:<12}{requests:>9}{rate:>10.1f}{latency:>10.1f}")
    print("\n".join(lines))
