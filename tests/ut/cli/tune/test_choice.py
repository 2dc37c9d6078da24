"""The choice, on tables of tokens a second by concurrency and repeat."""

from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from vllm.v1.spec_decode.dynamic.utils import build_dynamic_sd_schedule_lookup

from vllm_ascend.cli.tune import chart
from vllm_ascend.cli.tune.choice import OFF, Setting, beats, choose, schedule
from vllm_ascend.cli.tune.report import verdict
from vllm_ascend.cli.tune.search import lookups

LOADS = (1, 8, 32, 128)
K3, K7, K15 = (Setting(tokens=k) for k in (3, 7, 15))
ADAPTIVE = Setting(adaptive=True, tokens=15)


def table(gains, noise=0.01):
    """Invented gains over no speculation, each repeated three times."""
    return {
        setting: {
            load: [50 * load**0.8 * gain * (1 + noise * n) for n in (-1, 0, 1)]
            for load, gain in zip(LOADS, row, strict=True)
        }
        for setting, row in ({OFF: (1, 1, 1, 1)} | gains).items()
    }


FALLING = {K3: (2.0, 1.9, 1.6, 0.9), K7: (2.8, 2.5, 1.4, 0.8), K15: (3.1, 2.2, 1.0, 0.6)}


def test_a_schedule_changes_between_the_measured_loads():
    tiers = ((1, 2, 15), (3, 16, 7), (17, 64, 3), (65, 256, 0))
    assert schedule(table(FALLING), 256, ranks=1) == Setting(tiers, tokens=15)


def test_a_recorded_run_of_the_demo():
    """On the software NPU of a busy machine. The schedule did not keep its tiers' promise."""
    tiered = Setting(((1, 2, 1), (3, 4, 0)), tokens=1)
    rates = {
        OFF: {1: [6.83, 7.32], 4: [19.7, 17.68]},
        Setting(tokens=1): {1: [9.5, 9.66], 4: [10.56, 9.67]},
        Setting(tokens=4): {1: [3.92, 7.58], 4: [5.6, 3.29]},
        Setting(adaptive=True, tokens=4): {1: [6.75, 8.08], 4: [6.74, 7.23]},
        tiered: {1: [5.25, 5.42], 4: [13.39, 13.2]},
    }
    assert schedule(rates, 4, 1) == tiered and choose(rates) == OFF
    assert next(verdict(rates, OFF)) == "Speculation loses at concurrency 4, with every setting."


def test_data_parallel_ranks_each_see_their_share():
    tiers = ((1, 1, 15), (2, 4, 7), (5, 16, 3), (17, 64, 0))
    assert schedule(table(FALLING), 64, ranks=4).schedule == tiers


def test_a_schedule_is_chosen_only_if_it_measures_better():
    tiered = schedule(table(FALLING), 256, 1)
    assert choose(table(FALLING | {tiered: (3.1, 2.4, 1.5, 0.95)})) == tiered
    rates = table(FALLING | {tiered: (3.1, 2.3, 1.3, 0.85)})
    assert choose(rates) == K7
    assert [*verdict(rates, K7)][:2] == [
        "Speculation loses at concurrency 128, with every setting.",
        "The choice is slower than no speculation at concurrency 128.",
    ]


@pytest.mark.parametrize(
    ("noise", "chosen"), [(0.01, ADAPTIVE), (0.04, K7), (0.08, K3), (0.5, OFF)]
)
def test_a_difference_within_the_noise_chooses_the_simpler(noise, chosen):
    gains = {K3: (1.9,) * 4, K7: (2.1,) * 4, K15: (2.0,) * 4, ADAPTIVE: (2.2,) * 4}
    assert choose(table(gains, noise)) == chosen
    assert schedule(table(gains, noise), 256, 1) is None


def test_lookup_is_tried_beside_the_best_k_even_if_that_loses():
    long_copy = Setting(lookup=True, tokens=15, drafted=7)
    assert lookups(table(FALLING)) == [Setting(lookup=True, tokens=7), long_copy]
    assert lookups(table(FALLING), max_tokens=13)[1] == Setting(lookup=True, tokens=13, drafted=7)
    assert lookups(table({K3: (0.5,) * 4, K15: (0.9,) * 4})) == [Setting(lookup=True, tokens=15)]


@pytest.mark.parametrize(("gain", "is_chosen"), [(2.01, False), (2.2, True)])
def test_lookup_is_chosen_only_if_it_gains(gain, is_chosen):
    rates = table({K7: (2.0,) * 4, Setting(lookup=True, tokens=3): (gain,) * 4})
    assert choose(rates).lookup == is_chosen


def test_repeats_that_agree_do_not_make_a_tiny_gain_real():
    assert choose(table({K3: (1.015,) * 4}, noise=0)) == OFF
    assert choose(table({K3: (1.03,) * 4}, noise=0)) == K3


def test_one_k_that_ties_everywhere_needs_no_schedule():
    assert schedule(table({K3: (2, 2, 2, 1.5), K7: (2, 2.5, 2, 1.5)}), 256, 1) is None


def test_speculation_that_never_wins_is_left_out():
    rates = table({K3: (1, 0.9, 0.8, 0.7)})
    assert choose(rates) == OFF and schedule(rates, 256, 1) is None
    lost, advice = verdict(rates, OFF)
    assert "loses at concurrency 8, 32, 128" in lost and "without speculation" in advice


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.tuples(*[st.floats(0.5, 3)] * 4), min_size=3, max_size=3), st.integers(128, 300))
def test_vllm_gives_each_load_an_unbeaten_k(gains, seqs):
    rates = table(dict(zip((K3, K7, K15), gains, strict=True)), noise=0.05)
    if tiered := schedule(rates, seqs, 1):
        tokens = build_dynamic_sd_schedule_lookup(list(tiered.schedule), seqs, tiered.tokens)
        for load in LOADS:
            ours = rates[Setting(tokens=tokens[load])][load]
            assert not any(beats(other[load], ours) for other in rates.values())


def test_the_chart_puts_each_gain_at_its_height():
    picture = ElementTree.fromstring(chart.draw(table(FALLING), K7, "Atlas A2"))
    labels = {each.text: float(each.get("y")) - 4 for each in picture.findall("{*}text")}
    scale = labels["2.00×"] - labels["1.00×"]
    heights = [
        1 + (float(c.get("cy")) - labels["1.00×"]) / scale for c in picture.findall("{*}circle")
    ]
    assert heights == pytest.approx([1, 1, 1, 1, *sum(FALLING.values(), ())], abs=0.02)
    assert {"no speculation", "K=3", "K=7 (chosen)", "Atlas A2"} < labels.keys()
