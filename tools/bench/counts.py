"""The benchmark on the software NPU."""

import argparse
import itertools
import json
import os
import tempfile
from pathlib import Path
from typing import Any

from tools.bench import manual, models, timeline
from tools.bench.manual import Row
from tools.bench.processes import in_own_process

LAYERS = 8
VOCABULARY = 512
# The kind of target, the speculative method and further options of the engine.
SETUPS: dict[str, tuple[str, str | None, dict[str, Any]]] = {
    "No speculation": ("dense", None, {}),
    "DFlash": ("dense", "dflash", {}),
    "DSpark": ("dense", "dspark", {}),
    "EAGLE3": ("dense", "eagle3", {}),
    "DFlash, MoE": ("MoE", "dflash", {}),
    "DFlash, W8A8 dynamic": ("dense-W8A8", "dflash", {}),
    "DFlash, W8A8 static": ("dense-static", "dflash", {}),
    "DFlash, MoE, W8A8": ("MoE-W8A8", "dflash", {}),
    "DFlash, MoE, W4A8": ("MoE-W4A8", "dflash", {}),
    "DFlash, MoE, W4A16": ("MoE-W4A16", "dflash", {}),
    "DFlash, hybrid": ("hybrid", "dflash", {}),
    "MTP, hybrid": ("hybrid", "mtp", {}),
    "DFlash, MLA": ("MLA", "dflash", {}),
    "MTP, MLA": ("MLA", "mtp", {}),
    "MTP, MLA, W8A8": ("MLA-W8A8", "mtp", {}),
    "MTP, sparse": ("sparse", "mtp", {}),
    "MTP, sparse, int8 cache": ("sparse", "mtp", {"kv_cache_dtype": "int8"}),
    "MTP, V4": ("V4", "mtp", {}),
    "DSpark, V4": ("V4", "dspark", {}),
    "MTP, V4, W8A8": ("V4-W8A8", "mtp", {}),
    "DFlash, `FLASH_ATTN`": ("dense", "dflash", {"attention_backend": "FLASH_ATTN"}),
    "DFlash, no graphs": ("dense", "dflash", {"enforce_eager": True}),
}
TABLE = manual.Table(
    "counts on the software NPU",
    ("setup", "sampling"),
    manual.COUNTS | {"draft_launches": "Launches for the draft"},
    zeros={"padded_rows": "Padded rows", "idle_reads": "Idle reads"},
)


def samplings_of(setup: str, wanted: list[str]) -> list[str]:
    """Sampling costs the same after any model and draft, so only two are measured with each."""
    return [name for name in wanted if name == "greedy" or setup in ("No speculation", "DFlash")]


def _measure_engine(setup: str, cases: list[tuple[str, int]]) -> list[Row]:
    from vllm import LLM

    from tools.bench.steps import measure

    kind, method, options = SETUPS[setup]
    # The software NPU is slow to warm up every size, and no model changes which sizes there are.
    graphs = {"prefill_cudagraph_capture_token_sizes": [16]}
    if kind != "dense":
        graphs["decode_cudagraph_capture_request_sizes"] = sorted({size for _, size in cases})
    with tempfile.TemporaryDirectory() as folder:
        llm = LLM(
            **models.engine_options(Path(folder), kind, method, LAYERS, VOCABULARY),
            kv_cache_memory_bytes=2 << 30 if kind in ("hybrid", "V4", "V4-W8A8") else 1 << 29,
            kernel_config={"enable_jit_warmup": False},
            compilation_config=graphs,
            **options,
        )
    return [
        {"setup": setup, "sampling": sampling, "requests": requests}
        | measure(llm, requests, steps=2, sampling=sampling)
        for sampling, requests in cases
    ]


def run(options: argparse.Namespace) -> list[str]:
    """Returns the counts that are worse than the manual's."""
    os.environ.setdefault("VLLM_ASCEND_SIM_GIB", "8")
    print("Each step on the software NPU.")
    print(f"{'':<36}  {'  '.join(TABLE.columns.values())}", flush=True)
    rows: list[Row] = []
    for setup, (kind, *_) in SETUPS.items():
        samplings = samplings_of(setup, options.sampling)
        if kind not in options.models or not samplings:
            continue
        cases = list(itertools.product(samplings, options.requests))
        for row in in_own_process(_measure_engine, setup, cases):
            rows.append(row)
            cells = "".join(
                f"{row[key]:>{len(title) + 2}g}" for key, title in TABLE.columns.items()
            )
            print(f"{setup:<24}{row['sampling']:<8}{row['requests']:>4}{cells}", flush=True)
    (options.output / "bench.json").write_text(json.dumps(rows, indent=1))
    step = next((row["outline"] for row in rows if row["setup"] == "DFlash"), None)
    if step:
        folder = manual.PAGE.parent if options.record else options.output
        (folder / "timeline.svg").write_text(timeline.draw(step))
    print(f"\nWrote the results to {options.output}.")
    if options.record:
        TABLE.record(rows)
    return TABLE.excesses(rows)
