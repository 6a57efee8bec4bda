"""The statistics, on simulated runs."""

import math
import random

import pytest

from whyidle.tune import proof


def settle(rng, speedup, deviation, things_tried=1):
    ratios = []
    while (outcome := proof.decide(ratios, things_tried)) is None:
        ratios.append(speedup * math.exp(rng.gauss(0, deviation)))
    return outcome, ratios


@pytest.mark.parametrize(
    ("tail", "freedom", "value"),
    [
        (0.025, 1, 12.706),
        (0.025, 2, 4.303),
        (0.005, 3, 5.841),
        (0.001, 8, 4.501),
        (0.05, 11, 1.796),
    ],
)
def test_quantiles_match_the_tables(tail, freedom, value):
    assert proof.student_quantile(tail, freedom) == pytest.approx(value, abs=0.001)


@pytest.mark.parametrize("deviation", [0.01, 0.05, 0.3])
def test_a_tuning_of_five_useless_fixes_seldom_has_a_winner(deviation):
    rng = random.Random(0)
    tunings = [[settle(rng, 1, deviation, 5)[0] for _ in range(5)] for _ in range(200)]
    assert sum("faster" in outcomes for outcomes in tunings) <= 0.04 * len(tunings)


@pytest.mark.parametrize("deviation", [0.03, 0.1])
def test_a_true_gain_is_found_and_its_interval_holds_it(deviation):
    rng = random.Random(0)
    results = [settle(rng, 1.15, deviation, 3) for _ in range(200)]
    gains = [proof.gain_of(ratios, 3) for outcome, ratios in results if outcome == "faster"]
    assert len(gains) >= 180
    assert sum(gain.low <= 1.15 <= gain.high for gain in gains) >= 0.97 * len(gains)


def test_trying_more_things_widens_the_interval():
    ratios = [1.2, 1.25, 1.22, 1.18]
    assert proof.gain_of(ratios, 20).low < proof.gain_of(ratios, 1).low


def test_two_rounds_prove_nothing_and_a_trifle_is_no_gain():
    assert proof.decide([3.0, 3.0], 1, last_chance=True) == "no-difference"
    assert settle(random.Random(0), 1.02, 0)[0] == "no-difference"


def test_a_neighbour_that_halves_the_pace_now_and_then_makes_few_false_wins():
    rng, wins = random.Random(0), 0

    def rate():
        return rng.choice([1, 0.5]) * rng.gauss(1, 0.01)

    for _ in range(2000):
        rates, plain, outcome = [], [], None
        before = [rate(), rate()]
        while outcome is None:
            rates.append(rate()), plain.append(rate())
            ratios = [ours / theirs for ours, theirs in zip(rates, plain, strict=True)]
            outcome = proof.decide(ratios, 1, is_clear=proof.beats_the_best(rates, plain + before))
        wins += outcome == "faster"
    assert wins <= 0.015 * 2000
