"""The statistics, on simulated runs."""

import itertools
import math
import random
import statistics

import pytest

from whyidle.tune import proof
from whyidle.tune.proof import Pair
from whyidle.tune.work import Work, common_unit


def noisy(rng, deviation):
    return lambda: math.exp(rng.gauss(0, deviation))


def bursty(rng):
    """A neighbour that halves the pace, and comes and goes every few blocks."""
    slowdown = 1

    def seconds():
        nonlocal slowdown
        slowdown = 3 - slowdown if rng.random() < 0.3 else slowdown
        return slowdown * rng.gauss(1, 0.01)

    return seconds


def settle(rng, seconds, speedup=1, number=1, started=False):
    pairs, outcome, chance = [], None, proof.chance_for(number)
    best_plain_per_s = max(1 / seconds(), 1 / seconds())
    while outcome is None and len(pairs) < 150:
        plain_s, own_s = rng.sample([seconds(), seconds()], 2)
        pairs.append(Pair(1, plain_s, 1, own_s / speedup))
        best_plain_per_s = max(best_plain_per_s, 1 / plain_s)
        if started:
            outcome = proof.decide_apart(pairs, "starts", chance, best_plain_per_s)
        else:
            outcome = proof.decide_switched(pairs, pairs, chance)
    return outcome, pairs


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


def test_the_chances_of_any_number_of_proofs_sum_to_one_in_a_hundred():
    assert 0.0099 < sum(map(proof.chance_for, range(1, 10**4))) <= 0.01


def test_the_bets_are_fair_whatever_the_sizes_of_the_differences():
    sizes = [0.01, 0.7, 0.2, 0.05, 2, 0.1]
    stakes = [
        proof.evidence([Pair(1, 1, 1, math.exp(a * b)) for a, b in zip(sizes, signs, strict=True)])
        for signs in itertools.product((1, -1), repeat=len(sizes))
    ]
    assert statistics.fmean(stakes) == pytest.approx(1)


@pytest.mark.parametrize("started", [False, True])
@pytest.mark.parametrize("noise", [lambda rng: noisy(rng, 0.05), bursty])
def test_a_tuning_of_five_useless_fixes_seldom_has_a_winner(noise, started):
    rng, count = random.Random(0), 100 if started else 20
    tunings = [
        [settle(rng, noise(rng), 1, number, started)[0] for number in range(1, 6)]
        for _ in range(count)
    ]
    assert sum("faster" in outcomes for outcomes in tunings) <= 0.01 * count


@pytest.mark.parametrize(
    ("speedup", "deviation", "started"),
    [(1.05, 0.03, False), (1.5, 0.2, False), (1.15, 0.03, True)],
)
def test_a_true_gain_is_found_and_its_interval_holds_it(speedup, deviation, started):
    rng = random.Random(0)
    results = [settle(rng, noisy(rng, deviation), speedup, 3, started) for _ in range(60)]
    gains = [
        proof.gain_of(pairs, "starts" if started else "switched")
        for outcome, pairs in results
        if outcome == "faster"
    ]
    assert len(gains) >= 54
    assert sum(gain.low <= speedup <= gain.high for gain in gains) >= 0.96 * len(gains)


def test_few_pairs_prove_nothing_and_a_trifle_is_no_gain():
    pairs, rng = [Pair(1, 3, 1, 1)] * 5, random.Random(0)
    assert proof.decide_switched(pairs, pairs, proof.chance_for(1)) is None
    assert proof.decide_apart(pairs[:2], "starts", 0.002, 1 / 3, last_chance=True) != "faster"
    assert settle(rng, noisy(rng, 0), 1.02)[0] == "no-difference"


def test_a_large_gain_needs_four_pairs_after_its_screening_unless_the_arms_overlap():
    pairs, chance = [Pair(1, 3, 1, 1)] * 4, proof.chance_for(1)
    assert proof.decide_switched(pairs, pairs, chance, screening=pairs[:2]) == "faster"
    overlapping = [pairs[0], Pair(1, 9, 1, 3)]
    assert proof.decide_switched(pairs, pairs, chance, screening=overlapping) is None


@pytest.mark.parametrize("slow_share", [0.2, 0.5, 0.8])
def test_blocks_that_are_slow_at_random_seldom_look_like_a_clear_gain(slow_share):
    rng, wins = random.Random(0), 0
    for _ in range(5000):
        seconds = [1 + 2 * (rng.random() < slow_share) for _ in range(12)]
        pairs = [Pair(1, a, 1, b) for a, b in zip(seconds[::2], seconds[1::2], strict=True)]
        wins += proof.decide_switched(pairs[2:], pairs[2:], 0.002, False, pairs[:2]) == "faster"
    assert wins <= 0.001 * 5000


def test_a_rare_slow_block_outweighs_many_slightly_faster_ones():
    pairs = [Pair(1, 1, 1, 0.9 if number % 20 else 4) for number in range(60)]
    assert proof.evidence(pairs) > 10**6 and proof.speedup_of(pairs) < 1
    assert proof.decide_switched(pairs, pairs, 0.01) != "faster"


@pytest.mark.parametrize(
    ("before", "after", "unit"),
    [
        ((8, 64, 128), (32, 256, 512), "tokens"),
        # Padding was recognised on one side only, either way round.
        ((8, 60, 128), (32, 512, 512), "samples"),
        ((32, 512, 512), (8, 60, 128), "samples"),
        # Bucketing leaves the samples as they are.
        ((8, 64, 512), (8, 64, 64), "tokens"),
        # The samples themselves are longer, and then shorter.
        ((8, 256, 256), (8, 1024, 1024), "tokens"),
        ((8, 1024, 1024), (8, 256, 256), "tokens"),
        # Unexplained, so the smaller gain.
        ((8, 64, 128), (8, 80, 128), "samples"),
        ((8, 80, 128), (8, 64, 128), "tokens"),
        ((8, 64, 128), (8, 0, 0), "samples"),
        ((8, 0, 0), (0, 0, 0), "steps"),
    ],
)
def test_both_sides_count_their_work_in_one_unit(before, after, unit):
    assert common_unit(Work(1, *before), Work(1, *after)) == unit
