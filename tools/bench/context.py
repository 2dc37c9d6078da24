"""What ten times the context does to a step's host time and memory, over the real wheel."""

import argparse
import statistics
import tempfile
from contextlib import closing
from pathlib import Path

from tools.bench import models
from tools.bench.comparison import TURNS, RemoteEngine, environments_of

DELTA = dict(linear_key_head_dim=128, linear_value_head_dim=128, head_dim=256)
LATENT = dict(num_attention_heads=16, num_key_value_heads=16)
V4_RATIOS = [0, 0, *[4, 128] * 20, 4]
# The layers and heads of Qwen3.5-27B, and of one rank in eight of DeepSeek-V3, V3.2 and V4-Flash.
MODELS = {
    "hybrid": (
        64,
        dict(
            DELTA,
            linear_num_key_heads=16,
            linear_num_value_heads=48,
            num_attention_heads=24,
            num_key_value_heads=4,
        ),
    ),
    "MLA": (61, LATENT),
    "sparse": (61, LATENT | dict(index_n_heads=64, index_topk=2048)),
    "V4": (
        43,
        dict(num_attention_heads=8, index_n_heads=64, index_topk=512, compress_ratios=V4_RATIOS),
    ),
}
CONTEXTS = {"decode": 2048, "prefill": 8192}
OPTIONS = dict(max_num_seqs=4, max_model_len=170_000, kv_cache_memory_bytes=20 << 30)


def _medians(costs: list[tuple[float, int]]) -> tuple[float, float]:
    seconds, sizes = zip(*costs, strict=True)
    return statistics.median(seconds), statistics.median(sizes)


def _line(engine: RemoteEngine, step: str) -> str:
    length = CONTEXTS[step]
    short_costs, long_costs = [], []
    for _ in range(TURNS):
        short_costs.append(engine.call("at_context", step, length))
        long_costs.append(engine.call("at_context", step, 10 * length))
    short_time, short_size = _medians(short_costs)
    long_time, long_size = _medians(long_costs)
    return (
        f"{step:<9}{length:>8,}{1e3 * short_time:>9.2f}{long_time / short_time:>7.2f}"
        f"{short_size / 2**20:>10.1f}{long_size / short_size:>7.2f}"
    )


def run(options: argparse.Namespace) -> None:
    print("Each ratio is of ten times the context. Times compare only within this run.")
    print(f"{'':<17}{'Context':>8}{'CPU ms':>9}{'Ratio':>7}{'Peak MiB':>10}{'Ratio':>7}")
    with tempfile.TemporaryDirectory() as folder:
        (environment,) = environments_of(Path(folder), ["ours"]).values()
        for model in MODELS:
            if model not in options.models:
                continue
            layers, heads = MODELS[model]
            arguments = models.engine_options(
                Path(folder), model, "mtp", layers, models.QWEN3_VOCABULARY, **heads
            )
            with closing(RemoteEngine(environment, options.output / f"{model}.log")) as engine:
                engine.call("start", "ours", arguments | OPTIONS)
                for step in CONTEXTS:
                    print(f"{model:<8}{_line(engine, step)}", flush=True)
