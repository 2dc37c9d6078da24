"""The process with the wheel. Each part yields a claim's name with its fault, or with None."""

import contextlib
import os
import sys
from collections import Counter
from pathlib import Path

from tools.contract import vendor


def main(trace: Path, chosen: list[str]) -> bool:
    with contextlib.redirect_stdout(sys.stderr):
        vendor.load()
    from tools.contract import interface, launcher, plugin, recorded

    parts = {
        "names": lambda: interface.names(interface.names_in_use(vendor.ROOT / "vllm_ascend")),
        "schemas": lambda: interface.schemas(interface.software_schemas()),
        "calls": lambda: recorded.calls(recorded.read(trace, "calls")),
        "aten": lambda: recorded.aten(recorded.read(trace, "aten")),
        "graph": plugin.graph_sequence,
        "self-test": plugin.self_test,
        "profiler": plugin.profiling,
        "transfer": plugin.connectors,
        "launcher": launcher.builds,
        "dflash-engine": lambda: plugin.engine("qwen3", "dflash-window"),
        "dspark-engine": lambda: plugin.engine("qwen3_moe", "dspark"),
        "int8-dynamic": lambda: plugin.int8_engine("dense-W8A8", "bfloat16"),
        "int8-static": lambda: plugin.int8_engine("dense-static", "float16"),
        "int8-experts": lambda: plugin.int8_engine("MoE-W8A8", "bfloat16"),
        "int4-experts": lambda: plugin.int8_engine("MoE-W4A8", "bfloat16"),
    }
    passed = True
    for part in chosen:
        verdicts = list(parts[part]())
        faults = Counter(f"{claim}: {fault}" for claim, fault in verdicts if fault)
        print(f"{part:<14}{len(verdicts) - faults.total():>6} of {len(verdicts)} hold", flush=True)
        for fault, count in faults.most_common(20):
            repeats = f" ({count} times)" if count > 1 else ""
            print(f"  FAIL {fault}{repeats}", flush=True)
        if faults or not verdicts:
            passed = False
    return passed


if __name__ == "__main__":
    all_hold = main(Path(sys.argv[1]), sys.argv[2:])
    # Exit handlers are skipped: torch_npu's destroys the process groups that vLLM's then asks for.
    os._exit(0 if all_hold else 1)
