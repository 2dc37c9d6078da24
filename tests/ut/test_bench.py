"""The benchmark's judges. tests/e2e/test_step_costs.py runs it on engines."""

import itertools

import pytest

from tools.bench import comparison, counts, manual, wheel_engine, workload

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


def test_recording_one_size_of_batch_keeps_the_others(page):
    TABLE.record(rows(0, 28, 0, 0)[1:2], page)
    assert "| DFlash | 30 / 28 / 30 / 37 | 4 |" in page.read_text()
    with pytest.raises(ValueError, match="MTP is new"):
        TABLE.record(rows(9, 9, 9, 9, setup="MTP")[:1], page)


def test_a_remark_is_no_limit_and_a_zero_needs_no_column(page):
    table = manual.Table(
        "costs", ("setup",), {"launches": "Launches"}, {"mode": "Mode"}, {"uploads": "Uploads"}
    )
    page.write_text("<!-- costs -->\n\n| Old |\n|---|\n")
    measured = [row | {"mode": "full", "uploads": 0} for row in rows(9, 9, 9, 9)]
    table.record(measured, page)
    assert "| DFlash | full | 9 |" in page.read_text()
    assert table.excesses([measured[0] | {"mode": "other", "uploads": 2}], page) == [
        "DFlash, 1 requests: uploads 2, and there should be none."
    ]


def test_a_count_may_only_fall(page):
    assert TABLE.excesses(rows(29, 30, 30, 37), page) == []
    assert TABLE.excesses(rows(30, 31, 30, 37), page) == [
        "DFlash, 8 requests: launches 31, but page.md states 30."
    ]
    assert len(TABLE.excesses(rows(1, 1, 1, 1, setup="unstated"), page)) == 4


def test_the_manual_states_every_row():
    def labels(table):
        return {tuple(row[label] for label in table.labels) for row in table.stated()}

    ways = list(workload.SAMPLING)
    assert labels(counts.TABLE) == {
        (setup, way) for setup in counts.SETUPS for way in counts.samplings_of(setup, ways)
    }
    assert labels(comparison.TABLE) == {
        (model, step, way)
        for model, step in itertools.product(comparison.MODELS, comparison.STEPS_IN_A_TURN)
        for way in comparison.samplings_of(model, ways)
    }


def test_each_figure_is_compared_with_the_official_plugins_best():
    def result(cpu_ms, launches):
        return dict(cpu_ms=cpu_ms, launches=launches, blocking_reads=1, layer_operators=9)

    results = {"ours": result(2, 30), "default": result(8, 40), "decode": result(5, 90)}
    row = comparison.against_its_best(results)
    assert (row["cpu_ratio"], row["official_mode"]) == (0.4, "decode")
    assert row["default_cpu_ratio"] == 0.25
    assert (row["launches"], row["official_launches"]) == (30, 40)


def test_calls_to_cann_are_counted():
    calls = """
        enter upload triton:rotate aclnnMatmulGetWorkspaceSize aclnnMatmul aclmdlRIExecuteAsync
        aclrtSynchronizeEvent aclmdlRICaptureTaskUpdateBegin aclnnFusedInferAttentionScoreV3
        aclmdlRICaptureTaskUpdateEnd download leave aclrtSynchronizeEvent
    """
    counted = wheel_engine.count(calls.split())
    assert counted == {"launches": 4, "blocking_reads": 1, "task_updates": 1, "uploads": 1}
