"""The benchmark's judges. tests/e2e/test_step_costs.py runs it on engines."""

import itertools

import pytest

from tools.bench import comparison, counts, manual, models, wheel_engine, workload

TABLE = manual.Table("costs", ("setup",), {"launches": "Launches", "uploads": "Uploads"})


def rows(*launches, setup="DFlash"):
    return [
        {"setup": setup, "requests": requests, "launches": count, "uploads": 4}
        for requests, count in zip(workload.BATCHES, launches, strict=True)
    ]


@pytest.fixture
def page(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("Before\n\n<!-- costs -->\n\n| Old |\n|---|\n\nAfter\n")
    TABLE.record(rows(30, 30, 30, 37), page)
    return page


def test_recording_rewrites_only_the_table(page):
    table = "| Setup | Launches | Uploads |\n|---|---|---|\n| DFlash | 30 / 30 / 30 / 37 | 4 |\n"
    assert page.read_text() == f"Before\n\n<!-- costs -->\n\n{table}\nAfter\n"


def test_recording_keeps_the_lines_that_were_not_measured(page):
    TABLE.record(rows(9, 9, 9, 9, setup="MTP"), page)
    TABLE.record(rows(29, 29, 29, 29), page)
    assert "| DFlash | 29 | 4 |\n| MTP | 9 | 4 |\n\nAfter" in page.read_text()


def test_a_count_may_only_fall(page):
    assert TABLE.excesses(rows(29, 30, 30, 37), page) == []
    assert TABLE.excesses(rows(30, 31, 30, 37), page) == [
        "DFlash, 8 requests: launches 31, but page.md states 30."
    ]
    assert len(TABLE.excesses(rows(1, 1, 1, 1, setup="unstated"), page)) == 4


def test_the_manual_states_every_row():
    def labels(table):
        return {tuple(row[label] for label in table.labels) for row in table.stated()}

    def samplings(kind):
        return models.samplings_of(kind, list(workload.SAMPLING))

    setups = counts.SETUPS.items()
    assert labels(counts.TABLE) == {(s, way) for s, (kind, *_) in setups for way in samplings(kind)}
    steps = itertools.product(comparison.MODELS, comparison.STEPS_IN_A_TURN)
    cases = {(model, step, way) for model, step in steps for way in samplings(model)}
    assert labels(comparison.CPU_TABLE) == cases
    assert labels(comparison.COUNT_TABLE) == {(*c, p) for c in cases for p in ("ours", "official")}


def test_calls_to_cann_are_counted():
    calls = """
        enter upload triton:rotate aclnnMatmulGetWorkspaceSize aclnnMatmul aclmdlRIExecuteAsync
        aclrtSynchronizeEvent aclmdlRICaptureTaskUpdateBegin aclnnFusedInferAttentionScoreV3
        aclmdlRICaptureTaskUpdateEnd download leave aclrtSynchronizeEvent
    """
    counted = wheel_engine.count(calls.split())
    assert counted == {"launches": 4, "blocking_reads": 1, "task_updates": 1, "uploads": 1}
