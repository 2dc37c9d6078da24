"""The operators of a layer of experts under MC2, in both plugins, over the real torch_npu wheel."""

import argparse
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from tools.bench import models
from tools.bench.comparison import RemoteEngine, environments_of
from tools.kernel_check.toolchain import CHIPS

MODELS = ("MLA", "MoE-W4A8")
RANKS = 2
# On an A2 the official plugin uses MC2 only from 16 ranks on, and an A3 needs this hidden size.
CHIP = "A3"
HIDDEN_SIZE = 1024


def of_the_experts(layer: list[str]) -> list[str]:
    """Those of a decoder layer's operators that lie between the norms around the dispatch."""
    (dispatch,) = (index for index, name in enumerate(layer) if "MoeDistributeDispatch" in name)
    norms = [index for index, name in enumerate(layer) if "RmsNorm" in name]
    start = max(index for index in norms if index < dispatch) + 1
    end = min(index for index in norms if index > dispatch)
    return layer[start:end]


def _captured_layer(
    side: str, environment: dict[str, str], arguments: dict[str, Any], log: Path
) -> list[str]:
    launcher = {
        "CONTRACT_SOC": CHIPS[CHIP][0],
        "WORLD_SIZE": str(RANKS),
        "LOCAL_RANK": "0",  # Each process has an empty CANN of its own, with one device.
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "29500",
    }
    with ThreadPoolExecutor(RANKS) as pool, ExitStack() as stack:
        engines = []
        for rank in range(RANKS):
            variables = environment | launcher | {"RANK": str(rank)}
            engines.append(RemoteEngine(variables, log.with_suffix(f".{rank}.log")))
            stack.callback(engines[-1].close)
        list(pool.map(lambda engine: engine.call("start", side, arguments), engines))
        return engines[0].call("captured_layer")


def run(options: argparse.Namespace) -> list[str]:
    from tests.support.engine import enter_private_network  # It needs the device to be chosen.

    excesses = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        environments = environments_of(folder, options.plugins)
        enter_private_network()
        for model in [name for name in MODELS if name in options.models]:
            arguments = models.engine_options(
                folder, model, method=None, layers=5, vocabulary=512, hidden_size=HIDDEN_SIZE
            )
            arguments.update(
                data_parallel_size=RANKS,
                enable_expert_parallel=True,
                distributed_executor_backend="external_launcher",
                kv_cache_memory_bytes=1 << 28,
                max_num_seqs=8,
                max_num_batched_tokens=2048,
                compilation_config={"cudagraph_mode": "FULL_DECODE_ONLY"},
                seed=0,
            )
            counts = {}
            for plugin, environment in environments.items():
                side = "ours" if plugin == "ours" else "breakable"
                log = options.output / f"experts-{plugin}-{model}"
                operators = of_the_experts(_captured_layer(side, environment, arguments, log))
                counts[plugin] = len(operators)
                print(f"{model}, {plugin}: {len(operators)}: {' '.join(operators)}", flush=True)
            if len(counts) == 2 and counts["ours"] >= counts["official"]:
                excesses.append(f"{model}'s experts take no fewer operators than the official's")
    return excesses
