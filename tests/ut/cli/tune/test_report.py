"""The table, drift and a latency limit, on invented results."""

import pytest

from vllm_ascend.cli.tune import rates, report
from vllm_ascend.cli.tune.choice import OFF, Setting, choose

K3, K7 = Setting(tokens=3), Setting(tokens=7)


def repeats(speed, within_limit=None):
    """Three runs of 40 requests, with the keys that `vllm bench serve` gives them."""
    return [
        {
            "completed": 40,
            "output_throughput": speed * noise,
            "request_throughput": 2.0,
            "request_goodput": None if within_limit is None else 2.0 * within_limit,
            "mean_ttft_ms": 50.0,
            "p99_ttft_ms": 90.0,
            "mean_tpot_ms": 7.0,
            "p99_tpot_ms": 11.0,
        }
        for noise in (0.99, 1.0, 1.01)
    ]


def test_each_latency_stands_under_its_title():
    results = {OFF: {1: repeats(100, 1.0)}, K3: {1: repeats(200, 0.75)}}
    header, _, row, again = report.table(results, {1: repeats(90, 1.0)}).splitlines()
    expected = {
        "Gain": "2.00×",
        "TTFT ms": "50.0",
        "p99 TTFT": "90.0",
        "TPOT ms": "7.0",
        "p99 TPOT": "11.0",
        "In limit": "75%",
    }
    for title, cell in expected.items():
        assert row[: header.index(title) + len(title)].endswith(f" {cell}")
    assert "no speculation, again" in again and "0.90×" in again


@pytest.mark.parametrize(("speed", "words"), [(800, "-20% at concurrency 8"), (1100, "+10% at")])
def test_drift_is_named_where_it_exceeds_the_noise(speed, words):
    first = {1: repeats(100), 8: repeats(1000)}
    said = report.drift(first, {1: repeats(101), 8: repeats(speed)})
    assert words in said and "concurrency 1" not in said
    assert report.drift(first, {1: repeats(101), 8: repeats(990)}) is None


def test_a_latency_limit_overrules_speed():
    def results(**limit):
        return {
            OFF: {1: repeats(100, limit.get("off"))},
            K3: {1: repeats(150, limit.get("k3"))},
            K7: {1: repeats(200, limit.get("k7"))},
        }

    assert choose(rates.ranked(results())) == K7
    assert choose(rates.ranked(results(off=1.0, k3=1.0, k7=0.5))) == K3
    assert choose(rates.ranked(results(off=0.0, k3=0.2, k7=0.0))) == K3
    assert report.missed_limit(results()) is None
    hopeless = results(off=0.0, k3=0.0, k7=0.0)
    assert choose(rates.ranked(hopeless)) == K7
    assert "by speed alone" in report.missed_limit(hopeless)


def test_a_load_that_nothing_serves_in_time_does_not_vote():
    results = {
        OFF: {1: repeats(100, 1.0), 128: repeats(5000, 0.0)},
        K7: {1: repeats(150, 1.0), 128: repeats(2000, 0.0)},
    }
    assert choose(rates.throughput(results)) == OFF
    assert choose(rates.ranked(results)) == K7
    assert "at concurrency 128" in report.missed_limit(results)
