"""The rules that every kernel must pass, and the table of how each fared."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from tools.kernel_check import hivm
from tools.kernel_check.compiler import CHIPS, UB_BYTES, compile_launch
from tools.kernel_check.hazards import hazards
from tools.kernel_check.launches import Launch, read_trace, replay
from tools.kernel_check.masks import unguarded_loads
from tools.kernel_check.step import VOCAB

# Compiler versions disagree near the limit, so the kernels that we control keep clear of it.
OUR_UB_SHARE = 0.85
# Facts about data that no analysis of a kernel could find.
LOADED_BOUNDS = {"all_token_ids_ptr": VOCAB - 1}


@dataclass
class Row:
    variants: int = 0
    ub_bytes: dict[str, int] = field(default_factory=lambda: dict.fromkeys(CHIPS, 0))
    scalar_iterations: int = 0
    failures: list[str] = field(default_factory=list)
    first_failed: Launch | None = None


def check(launches: Iterable[Launch], trace: Path | None = None) -> dict[str, Row]:
    """Compile `launches`, and hold them against what the software NPU recorded in `trace`."""
    rows: dict[str, Row] = defaultdict(Row)
    launches = list(launches)
    kernels = {launch.name: launch.kernel for launch in launches}
    variants = {launch.variant for launch in launches}
    for record in read_trace(trace) if trace else ():
        if record["kernel"] not in kernels:
            rows[record["kernel"]].failures.append(
                "launched in the tests, but not in the catalogue"
            )
            continue
        # Types or flags that the catalogue did not foresee are compiled as they were recorded.
        launch = replay(record, kernels[record["kernel"]])
        if launch.variant not in variants:
            variants.add(launch.variant)
            launches.append(launch)
    for launch in launches:
        _judge(launch, rows[launch.name])
    return dict(rows)


def _judge(launch: Launch, row: Row) -> None:
    row.variants += 1
    is_ours = not launch.name.startswith("vllm.")
    bounds = {
        i: LOADED_BOUNDS[name] for i, name in enumerate(launch.types) if name in LOADED_BOUNDS
    }
    for chip in CHIPS:
        compiled = compile_launch(launch, chip)
        failures = list(hazards(compiled.ttir, bounds))
        if compiled.error:
            failures.append(compiled.error)
        else:
            row.ub_bytes[chip] = max(row.ub_bytes[chip], compiled.ub_bytes)
            iterations = sum(hivm.scalar_loops(compiled.hivm))
            row.scalar_iterations = max(row.scalar_iterations, iterations)
            failures += unguarded_loads(compiled.ttir)
            if compiled.widened_stores:
                failures.append(
                    "a masked store rewrites its whole tile, racing with other programs"
                )
            if is_ours and compiled.ub_bytes > OUR_UB_SHARE * UB_BYTES:
                failures.append(f"over {OUR_UB_SHARE:.0%} of UB")
            if is_ours and hivm.scalar_loops(compiled.hivm):
                failures.append("a scalar loop over the elements of a tile")
        row.failures += failures
        if failures:
            row.first_failed = row.first_failed or launch


def table(rows: dict[str, Row]) -> str:
    def short(name: str) -> str:
        return name.removeprefix("vllm.v1.worker.gpu.").removeprefix("spec_decode.")

    width = max(len(short(name)) for name in rows)
    chips = "".join(f"  UB {chip}" for chip in CHIPS)
    lines = [f"{'Kernel':{width}}  Variants{chips}  Scalar steps  Result"]
    for name, row in sorted(rows.items()):
        shares = "".join(f"{used / UB_BYTES:7.0%}" for used in row.ub_bytes.values())
        result = "FAIL: " + "; ".join(dict.fromkeys(row.failures)) if row.failures else "ok"
        if row.first_failed:
            result += f" (first with {row.first_failed.constants})"
        lines.append(
            f"{short(name):{width}}{row.variants:10}{shares}{row.scalar_iterations:14}  {result}"
        )
    return "\n".join(lines)
