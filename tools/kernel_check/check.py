"""The rules that every kernel must pass, and the table of how each fared."""

import gc
import math
import multiprocessing
import os
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path

from tools.kernel_check import hivm
from tools.kernel_check.compiler import UB_BYTES, Compiled, compile_launch
from tools.kernel_check.launches import Launch, read_trace, replay
from tools.kernel_check.masks import lost_masks
from tools.kernel_check.overflow import overflows
from tools.kernel_check.toolchain import CHIPS

# Compiler versions disagree near the limit, so the kernels that we control keep clear of it.
OUR_UB_SHARE = 0.85
# The most blocks that CANN launches. A kernel that is not folded takes one for each program.
MAX_BLOCKS = 65_535
# Our kernels whose job is to scatter, which takes a transfer for each element however it is done.
SCATTERS = {"vllm_ascend.kernels.runner.token_counts.count_tokens_kernel"}


@dataclass
class Verdict:
    """On one variant of a kernel."""

    ub_bytes: dict[str, int] = field(default_factory=dict)
    scalar_iterations: int = 0
    failures: list[str] = field(default_factory=list)


@dataclass
class Row:
    variants: int = 0
    ub_bytes: dict[str, int] = field(default_factory=lambda: dict.fromkeys(CHIPS, 0))
    scalar_iterations: int = 0
    failures: list[str] = field(default_factory=list)
    first_failed: Launch | None = None

    def add(self, launch: Launch, verdict: Verdict) -> None:
        self.variants += 1
        for chip, used in verdict.ub_bytes.items():
            self.ub_bytes[chip] = max(self.ub_bytes[chip], used)
        self.scalar_iterations = max(self.scalar_iterations, verdict.scalar_iterations)
        self.failures += verdict.failures
        if verdict.failures:
            self.first_failed = self.first_failed or launch


def check(launches: Iterable[Launch], trace: Path | None = None) -> dict[str, Row]:
    """Compile `launches`, and hold them against what the software NPU recorded in `trace`."""
    rows: dict[str, Row] = defaultdict(Row)
    catalogued: dict[str, list[Launch]] = defaultdict(list)
    by_code: dict[str, list[Launch]] = defaultdict(list)
    variants: set[str] = set()
    for launch in launches:
        catalogued[launch.name].append(launch)
        by_code[launch.key].append(launch)
        variants.add(launch.variant)
    records = read_trace(trace) if trace else ()
    for record in records:
        name = record["kernel"]
        if name not in catalogued:
            rows[name].failures.append("launched in the tests, but not in the catalogue")
            continue
        # Types or flags that the catalogue did not foresee are compiled as they were recorded.
        launch = replay(record, catalogued[name])
        if launch.variant not in variants:
            variants.add(launch.variant)
            by_code[launch.key].append(launch)
    for launch, verdict in _judge_in_parallel(list(by_code.values())):
        rows[launch.name].add(launch, verdict)
    return dict(rows)


def _judge_in_parallel(groups: list[list[Launch]]) -> Iterator[tuple[Launch, Verdict]]:
    """Each in a process of its own: much of the compiler runs in its caller's, and may crash."""
    fork = multiprocessing.get_context("fork")
    cores = len(os.sched_getaffinity(0))
    gc.freeze()  # A collection in a child would copy all of this process's memory.
    waiting = groups[::-1]
    running: dict[Connection, tuple[Launch, BaseProcess]] = {}
    while waiting or running:
        if waiting and len(running) < cores:
            launches = waiting.pop()
            receiver, sender = fork.Pipe(duplex=False)
            process = fork.Process(target=_send_verdict, args=(launches, sender))
            process.start()
            sender.close()
            running[receiver] = launches[0], process
            continue
        for receiver in wait(running):
            launch, process = running.pop(receiver)
            try:
                verdict = receiver.recv()
            except EOFError:
                verdict = Verdict(failures=["its check crashed: see the error above"])
            process.join()
            yield launch, verdict


def _send_verdict(launches: list[Launch], sender: Connection) -> None:
    sys.stdout = open(os.devnull, "w")  # noqa: SIM115  # The compiler prints advice.
    sender.send(_judge(launches))


def _judge(launches: list[Launch]) -> Verdict:
    """The launches compile to the same code, but may differ in their sizes."""
    verdict = Verdict()
    for chip in CHIPS:
        compiled = compile_launch(launches[0], chip)
        if compiled.error:
            verdict.failures.append(compiled.error)
            return verdict
        verdict.ub_bytes[chip] = compiled.ub_bytes
        iterations = sum(hivm.scalar_loops(compiled.hivm))
        verdict.scalar_iterations = max(verdict.scalar_iterations, iterations)
        verdict.failures += _broken_rules(launches[0], compiled, chip)
    by_sizes = {repr((launch.sizes, launch.grid)): launch for launch in launches}
    for launch in by_sizes.values():
        verdict.failures += overflows(compiled.source_ir, launch)
        if not compiled.is_folded and math.prod(launch.grid) > MAX_BLOCKS:
            verdict.failures.append(f"over {MAX_BLOCKS:,} programs that are not folded")
    return verdict


def _has_headroom(launch: Launch, compiled: Compiled, chip: str) -> bool:
    """The compiler reuses a finished loop's memory only when it runs out, so it may fill it all."""
    allowed_bytes = int(OUR_UB_SHARE * UB_BYTES)
    if compiled.ub_bytes <= allowed_bytes:
        return True
    return not compile_launch(launch, chip, reserved_bytes=UB_BYTES - allowed_bytes).error


def _broken_rules(launch: Launch, compiled: Compiled, chip: str) -> Iterator[str]:
    yield from lost_masks(compiled.ttir)
    if re.search(r'%\w+:\d+ = "?tt\.reduce', compiled.ttir):
        yield "a reduction that carries an index"
    if hivm.locks_each_element(compiled.hivm):
        yield "a lock for each element"
    if not launch.name.startswith("vllm."):
        if not _has_headroom(launch, compiled, chip):
            yield f"over {OUR_UB_SHARE:.0%} of UB"
        if hivm.scalar_loops(compiled.hivm) and launch.name not in SCATTERS:
            yield "a scalar loop over the elements of a tile"


def table(rows: dict[str, Row]) -> str:
    def short(name: str) -> str:
        return name.removeprefix("vllm.v1.worker.gpu.").removeprefix("spec_decode.")

    width = max(len(short(name)) for name in rows)
    chips = "".join(f"  UB {chip}" for chip in CHIPS)
    lines = [f"{'Kernel':{width}}  Variants{chips}  Scalar steps  Result"]
    for name, row in sorted(rows.items()):
        shares = "".join(f"{used / UB_BYTES:7.0%}" for used in row.ub_bytes.values())
        result = "ok"
        if row.failures:
            result = "FAIL: " + "; ".join(dict.fromkeys(row.failures))
        if row.first_failed:
            result += f" (first with {row.first_failed.constants})"
        lines.append(
            f"{short(name):{width}}{row.variants:10}{shares}{row.scalar_iterations:14}  {result}"
        )
    return "\n".join(lines)
