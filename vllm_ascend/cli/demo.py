"""`vllm-ascend demo`: a real `vllm serve`, with a model and a draft that suit a laptop."""

import argparse
import json
import os
import shlex
import sys
from pathlib import Path

from vllm_ascend import register_platform

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DRAFTS = Path(__file__).with_name("drafts")
DRAFT_TOKENS = 4  # As many as the drafts were fitted for.
# vLLM would otherwise look up this machine's address, listen on it and report usage.
LOCAL = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "VLLM_NO_USAGE_STATS": "1"}


def speculation(method: str) -> dict[str, object]:
    return {"method": method, "model": str(DRAFTS / method), "num_speculative_tokens": DRAFT_TOKENS}


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="vllm-ascend demo",
        description=f"Serve {MODEL} on 127.0.0.1:8000. Other arguments go to `vllm serve`.",
        allow_abbrev=False,
    )
    parser.add_argument("--method", choices=("dflash", "dspark"), default="dflash")
    options, extra = parser.parse_known_args(argv)

    settings = {name: os.environ.get(name, value) for name, value in LOCAL.items()}
    if not register_platform():
        print("No Ascend card found: using the software NPU, which runs on the CPU.")
        settings["VLLM_ASCEND_SIM"] = "a2"
    flags = {
        "--host": "127.0.0.1",
        "--port": "8000",
        "--max-num-seqs": "4",
        "--max-num-batched-tokens": "256",
        "--kv-cache-memory-bytes": "512M",
        "--speculative-config": json.dumps(speculation(options.method)),
    }
    command = ["serve", MODEL]
    for flag, value in flags.items():
        command += [flag, value]
    command += extra
    assignments = [f"{name}={shlex.quote(value)}" for name, value in settings.items()]
    print(*assignments, shlex.join(["vllm", *command]), flush=True)
    vllm = [sys.executable, "-m", "vllm.entrypoints.cli.main"]  # The `vllm` beside this plugin.
    os.execve(sys.executable, [*vllm, *command], os.environ | settings)
