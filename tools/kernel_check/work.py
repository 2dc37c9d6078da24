"""The work of some launches on an A2: in total, on the busiest core, and by the cost model."""

import heapq
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeVar

from tools.kernel_check import cost_model
from tools.kernel_check.compiler import Compiled, compile_launch
from tools.kernel_check.execution import Operations, execute
from tools.kernel_check.launches import Launch, intercepted
from tools.kernel_check.toolchain import CHIPS

# Each AI core has two.
VECTOR_CORES = 2 * CHIPS["A2"][1]
Result = TypeVar("Result")
_compiled: dict[str, Compiled] = {}


def _summary(operations: Operations) -> Counter[str]:
    work: Counter[str] = Counter()
    for (name, elements, element_size), count in operations.items():
        if name == "pipe_barrier":
            work["barriers"] += count
        elif name in ("load", "store"):
            work["transfers"] += count
            work["bytes"] += count * elements * element_size
            work["transfer time"] += count * cost_model.price(name, elements, element_size)
        else:
            work["vector ops"] += count
            work["elements"] += count * elements
            work["vector time"] += count * cost_model.price(name, elements, element_size)
    return work


def _time(work: Counter[str]) -> float:
    """The cost model lets transfers and arithmetic overlap fully."""
    return max(work["transfer time"], work["vector time"])


def _folded(programs: list[Counter[str]]) -> list[Counter[str]]:
    """The compiler gives a core every 40th program, however long each takes."""
    cores: list[Counter[str]] = [Counter() for _ in range(VECTOR_CORES)]
    for index, program in enumerate(programs):
        cores[index % VECTOR_CORES].update(program)
    return cores


def _dealt(programs: list[Counter[str]]) -> list[Counter[str]]:
    """Without folding, each program starts on the core that is free first."""
    cores: list[Counter[str]] = [Counter() for _ in range(VECTOR_CORES)]
    free_at = [(0.0, core) for core in range(VECTOR_CORES)]
    for program in programs:
        start, core = free_at[0]
        cores[core].update(program)
        heapq.heapreplace(free_at, (start + _time(program), core))
    return cores


@dataclass
class LaunchWork:
    launch: Launch
    """Without its tensors, which may be large."""
    compiled: Compiled
    schedules: list[list[Counter[str]]]
    """Each core's work: first as compiled, then in any other order that the launch is allowed."""

    @property
    def cores(self) -> list[Counter[str]]:
        return self.schedules[0]

    def busiest(self, amount: Callable[[Counter[str]], float]) -> float:
        return min(max(map(amount, cores)) for cores in self.schedules)


@dataclass
class Work:
    """Counts are named "elements", "vector ops", "bytes", "transfers" and "barriers"."""

    launches: list[LaunchWork]

    def total(self, count: str) -> int:
        return sum(core[count] for launch in self.launches for core in launch.cores)

    def busiest(self, count: str) -> int:
        """A launch ends with its busiest core, so this adds up those of all launches."""
        return sum(launch.busiest(lambda core: core[count]) for launch in self.launches)

    def cores_used(self) -> list[int]:
        """How many cores do vector arithmetic, in each launch."""
        return [sum(core["elements"] > 0 for core in launch.cores) for launch in self.launches]

    def time_as_run(self) -> float:
        """The cost model's microseconds for the operations that the busiest cores executed."""
        return sum(launch.busiest(_time) for launch in self.launches)

    def time_as_written(self) -> float:
        """The same from Triton IR, for kernels whose loops and branches do not depend on data."""
        return sum(
            cost_model.as_written(each.launch, each.compiled.ttir, VECTOR_CORES)
            for each in self.launches
        )


def measure(call: Callable[[], Result], at_best: bool = False) -> tuple[Work, Result]:
    """Compile the kernels that `call` launches on CPU tensors, and run them once it has returned.

    With `at_best`, a launch counts as folded or not, whichever is better for it.
    """
    with intercepted() as launches:
        result = call()
    work = Work([])
    for launch in launches:
        if launch.key not in _compiled:
            _compiled[launch.key] = compile_launch(launch, "A2")
        compiled = _compiled[launch.key]
        if compiled.error:
            raise RuntimeError(f"{launch.name}: {compiled.error}")
        programs = [_summary(each) for each in execute(launch, compiled, VECTOR_CORES)]
        schedules = [_folded(programs)] if compiled.is_folded else []
        if at_best or not compiled.is_folded:
            schedules.append(_dealt(programs))
        work.launches.append(LaunchWork(replace(launch, values=launch.sizes), compiled, schedules))
    return work, result
