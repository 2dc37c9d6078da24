"""The benchmark on the software NPU."""

import json
import tempfile
from pathlib import Path
from typing import Any

from tests.support.checkpoints import Checkpoints
from tests.support.engine import Engine
from tools.bench import timeline
from tools.bench.steps import measure

THIN = dict(hidden_size=64, intermediate_size=64, num_attention_heads=1, num_key_value_heads=1)
LAYERS, DRAFT_LAYERS, DRAFT_TOKENS = 64, 5, 8
BATCHES = (1, 8, 32, 256)
SETUPS = {
    "eager": {"enforce_eager": True},
    "graphs": {},
    "flash": {"attention_backend": "FLASH_ATTN"},
}
COLUMNS = {
    "requests": "requests",
    "blocking_reads": "reads",
    "idle_reads": "idle reads",
    "runnable_during_read": "ops in read",
    "task_updates": "updates",
    "launches": "launches",
    "draft_launches": "for draft",
    "kernels_per_layer": "per layer",
    "uploads": "uploads",
    "padded_rows": "padded rows",
    "tokens_per_pass": "tokens/pass",
    "vllm_ms": "vLLM ms",
    "ours_ms": "our ms",
    "updates_ms": "update ms",
}
Row = dict[str, Any]


def timed(requests: int, setup: str) -> int:
    """Steps to profile. Eager times are only for comparison."""
    return max(2, min(8 if setup == "eager" else 160, 320 // requests))


def _measure_engine(checkpoints: Checkpoints, method: str, setup: str) -> list[Row]:
    target = checkpoints.target(num_hidden_layers=LAYERS, **THIN)
    speculation = None
    if method != "none":
        draft = checkpoints.draft(method, target, num_hidden_layers=DRAFT_LAYERS, **THIN)
        speculation = dict(method=method, model=draft, num_speculative_tokens=DRAFT_TOKENS)
    batches = BATCHES[:2] if setup == "flash" else BATCHES
    cases = [(requests, 16) for requests in batches]
    if (method, setup) == ("dflash", "graphs"):
        cases += [(8, 128), (8, 1280), (80, 16)]
    with Engine(
        target,
        env={"VLLM_ASCEND_SIM_GIB": "8", "VLLM_LOGGING_LEVEL": "ERROR", "TQDM_DISABLE": "1"},
        dtype="bfloat16",
        speculative_config=speculation,
        max_num_seqs=max(batches),
        max_model_len=2048,
        max_num_batched_tokens=4096,
        kv_cache_memory_bytes=1 << 30,
        disable_log_stats=True,
        kernel_config={"enable_jit_warmup": False},
        **SETUPS[setup],
    ) as engine:
        return [
            {"method": method, "setup": setup, "requests": requests, "context": context}
            | engine.call(measure, requests, 2, context, timed(requests, setup))
            for requests, context in cases
        ]


def _targets(rows: list[Row]) -> list[tuple[str, float, float]]:
    def worst(
        name: str, setup: str, methods: tuple[str, ...] = ("none", "dflash", "dspark")
    ) -> Any:
        return max(r[name] for r in rows if r["setup"] == setup and r["method"] in methods)

    def host_ms(requests: int, context: int) -> float:
        key = ("dflash", "graphs", requests, context)
        row = next(r for r in rows if (r["method"], r["setup"], r["requests"], r["context"]) == key)
        return row["vllm_ms"] + row["ours_ms"]

    return [
        ("Blocking reads without speculation", worst("blocking_reads", "graphs", ("none",)), 0),
        ("Blocking reads with DFlash or DSpark", worst("blocking_reads", "graphs"), 1),
        ("Reads that leave the device nothing", worst("idle_reads", "graphs"), 0),
        ("Reads with flash-attn-npu", worst("blocking_reads", "flash"), 0),
        ("Task updates with flash-attn-npu", worst("task_updates", "flash"), 0),
        ("Draft launches beyond CUDA's", worst("draft_launches_beyond_cuda", "graphs"), 0),
        ("The same with flash-attn-npu", worst("draft_launches_beyond_cuda", "flash"), 0),
        ("Kernels in a dense Qwen3 layer", worst("kernels_per_layer", "graphs"), 10),
        ("The same with flash-attn-npu", worst("kernels_per_layer", "flash"), 10),
        ("Our host time over vLLM's", worst("our_share", "graphs"), 0.1),
        ("Host time at ten times the context", host_ms(8, 1280) / host_ms(8, 128), 1.2),
        ("Host time at ten times the batch", host_ms(80, 16) / host_ms(8, 16), 10),
    ]


def run(output: Path) -> None:
    rows: list[Row] = []
    print("Each step on the software NPU. Times are this CPU's, and compare only within this run.")
    print(f"{'':<23}" + "".join(f"{title:>{len(title) + 2}}" for title in COLUMNS.values()))
    with tempfile.TemporaryDirectory() as folder:
        checkpoints = Checkpoints(Path(folder))
        for method in ("none", "dflash", "dspark"):
            for setup in SETUPS:
                for row in _measure_engine(checkpoints, method, setup):
                    rows.append(row | {"our_share": row["ours_ms"] / row["vllm_ms"]})
                    cells = (f"{round(row[k], 2):>{len(t) + 2}g}" for k, t in COLUMNS.items())
                    label = f"{method} {setup}, {row['context']} in"
                    print(f"{label:<23}" + "".join(cells), flush=True)
    targets = _targets(rows)
    print(f"\n{'Worst case with graphs':<40}{'measured':>9}{'target':>8}")
    for name, measured, limit in targets:
        print(f"{name:<40}{measured:>9.3g}{limit:>8}  {'met' if measured <= limit else 'MISSED'}")
    (output / "bench.json").write_text(json.dumps({"steps": rows, "targets": targets}, indent=1))
    drawn = next(r for r in rows if (r["method"], r["setup"]) == ("dflash", "graphs"))
    (output / "timeline.svg").write_text(timeline.draw(drawn["outline"]))
    print(f"\nWrote bench.json and timeline.svg to {output}.")
