"""Runs the probes on the present device, and carries on past one that kills its process."""

from collections.abc import Iterator

from vllm_ascend.cli.check.isolation import Stopped, isolated
from vllm_ascend.cli.check.report import Finding, Report
from vllm_ascend.cli.check.start import start_device

START = "The device starts"


def _run_probes(only: str, done: int) -> Iterator[tuple[dict[str, str], list[str]] | Finding]:
    """Yields the device's facts with the probes' names, and then a finding for each probe."""
    facts = start_device()
    from vllm_ascend.cli.check import probes

    names = [name for name in probes.PROBES if only.lower() in name.lower()]
    yield facts, names
    for name in names[done:]:
        finding = probes.run(name)
        yield finding
        if finding.status == "FAIL" and not probes.device_recovered():
            return


def examine(report: Report, only: str, timeout: float) -> None:
    from tqdm import tqdm  # vLLM's, so it may be missing until the installation has passed.

    found: list[Finding] = []
    names = [START]
    with tqdm(desc=START, total=1, leave=False, disable=None, unit="check") as progress:
        while len(found) < len(names):
            results = isolated(_run_probes, only, len(found), timeout=timeout)
            try:
                facts, names = next(results)
            except Stopped as stop:
                found.append(Finding("FAIL", START, str(stop)))
                break
            report.facts.update(facts)
            progress.total = len(names)
            try:
                for name in names[len(found) :]:
                    progress.set_description(name)
                    if (finding := next(results, None)) is None:
                        break
                    found.append(finding)
                    progress.update()
            except Stopped as stop:
                found.append(Finding("FAIL", name, str(stop)))
                progress.update()
            finally:
                results.close()
    report.findings += found or [Finding("FAIL", f"No check's name holds {only!r}", "Drop --only.")]
