"""The search, against a made-up job on a virtual clock: order, budget, noise and failure."""

import itertools
import math
import random

import pytest

from tune.made_up_job import Effect, World
from whyidle.fixes.entry import Candidate
from whyidle.model.plan import Setup
from whyidle.tune.evaluation import NEEDS_A_START
from whyidle.tune.result import beaten_ceiling, tuning_of

EXACT = ["gc=rare", "debug=off", "empty_cache=rare", "pin_memory=true"]
FAULTS = ["crashes", "crashes from the start", "gives up", "no effect", "diverges"]
SEEDS = range(20)


def best_of(search):
    return set(search.best().setup.labels) if search.best() else set()


def trial_of(search, label):
    return next(each for each in search.tally.trials if each.fixes[-1] == label)


@pytest.mark.parametrize("order", [*itertools.permutations(EXACT[:3])], ids=" ".join)
def test_fixes_are_tried_in_the_order_of_their_likely_gain(order):
    effects = {label: Effect(1.5, predicted=4 - order.index(label)) for label in EXACT[:3]}
    search = World(effects).search()
    tried = [each.fixes[-1] for each in search.tally.trials]
    assert tried[:3] == [*order] and best_of(search) == set(order)
    assert search.confirmed is search.best() and search.tally.runner.starts == 2


@pytest.mark.parametrize("bursts", [0, 0.05])
def test_gains_multiply_and_their_interval_holds_the_truth(bursts):
    held = 0
    for seed in SEEDS:
        effects = {"gc=rare": Effect(3), "debug=off": Effect(1), "pin_memory=true": Effect(1.4)}
        search = World(effects, seed, bursts=bursts).search()
        if best_of(search) == {"gc=rare", "pin_memory=true"}:
            low, high = search.best().trial.interval
            held += low <= 4.2 <= high < 1.5 * low
        else:  # A neighbour that arrives for the last start makes it look like a failure.
            assert bursts and "of the pace" in trial_of(search, "pin_memory=true").reason
    assert held >= len(SEEDS) - (2 if bursts else 0)


@pytest.mark.parametrize("is_real_run", [False, True])
@pytest.mark.parametrize(("noise", "bursts"), [(0.02, 0), (0.15, 0), (0.05, 0.2)])
def test_useless_fixes_do_not_win(noise, bursts, is_real_run):
    effects = {"gc=rare": Effect(1), "pin_memory=true": Effect(1)}
    worlds = (World(effects, seed, noise=noise, bursts=bursts) for seed in range(25))
    assert not [each.seed for each in worlds if best_of(each.search(35, is_real_run=is_real_run))]


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("place", range(3))
def test_a_faulty_fix_is_never_recommended_and_costs_no_other_its_win(fault, place):
    labels = EXACT[:3]
    effects = {label: Effect(2, fault if label == labels[place] else None) for label in labels}
    search = World(effects).search()
    assert labels[place] not in best_of(search)
    trial = trial_of(search, labels[place])
    assert trial.outcome == ("failed" if fault == "crashes" else "rejected") and not trial.speedup
    # What was proven on top of a fix that fails the last start goes with it.
    sound = labels[:place] if fault == "crashes from the start" else {*labels} - {labels[place]}
    assert best_of(search) == set(sound)


@pytest.mark.parametrize("after_calls", [10, 100, 400, 1500])
def test_a_fix_that_gives_up_late_is_withdrawn(after_calls):
    effects = {"gc=rare": Effect(2, "gives up", after_calls)} | {n: Effect(1.2) for n in EXACT[1:]}
    search = World(effects).search()
    assert best_of(search) == set(EXACT[1:])
    assert "cannot cope" in trial_of(search, "gc=rare").reason


def test_no_budget_is_overrun_and_what_is_left_out_is_named():
    for seed in range(60):
        chance = random.Random(seed)
        effects = {label: Effect(chance.choice([0.7, 1, 1.1, 3])) for label in EXACT}
        step_s, start_s = chance.choice([0.005, 0.05, 0.5]), chance.choice([1, 10])
        budget_s, world = chance.uniform(25, 150), World(effects, seed, step_s, start_s)
        search = world.search(budget_s)
        tuning = tuning_of(search, "", [], is_final=True)
        assert world.clock_s <= budget_s
        assert all(effects.get(label, Effect()).speedup > 1 for label in best_of(search))
        named = {label for each in tuning.trials for label in each.fixes} | {*tuning.untried}
        assert named >= effects.keys(), seed


@pytest.mark.parametrize("length_calls", [60, 150])
def test_a_job_that_ends_is_started_again_until_the_gain_is_proven(length_calls):
    search = World({"gc=rare": Effect(2)}, length_calls=length_calls).search()
    assert best_of(search) == {"gc=rare"} and search.tally.runner.starts > 2


@pytest.mark.parametrize("most_jobs", [math.inf, 1])
def test_a_fix_that_cannot_be_switched_is_proven_by_jobs_of_its_own(most_jobs):
    world = World({"debug=off": Effect(2, "needs a start")}, most_jobs=most_jobs)
    search = world.search()
    assert best_of(search) == {"debug=off"} and (search.tally.runner.starts < 6) == (most_jobs > 1)
    assert not [block for _, block in world.orders if "debug" in block.fixes]


@pytest.mark.parametrize("most_jobs", [math.inf, 2, 1])
def test_each_value_of_a_flag_is_tried_against_the_first(most_jobs):
    effects = {"flag=b": Effect(0.5), "flag=c": Effect(2), "flag=d": Effect(1.3)}
    world = World(effects | {"flag=e": Effect(3, "diverges")}, most_jobs=most_jobs)
    search = world.search(varied=[[{"flag": each} for each in "abcde"]])
    outcomes = [each.outcome for each in search.tally.trials]
    assert outcomes == ["slower", "faster", "faster", "rejected"]
    assert sum("flag=e" in labels for labels, _ in world.orders) == 1
    # The plain job starts twice, to show how far it differs from itself.
    assert search.tally.runner.starts == 6 or most_jobs < math.inf


def test_what_tells_two_processes_of_one_program_apart_is_no_gain():
    worlds = (World({"flag=b": Effect(1.035)}, seed, noise=0.005) for seed in range(10))
    assert not any(each.search(varied=[[{"flag": "a"}, {"flag": "b"}]]).best() for each in worlds)


@pytest.mark.parametrize(("allowed", "wins"), [("exact", False), ("numerics", True)])
def test_the_risk_level_is_measured_and_each_level_gets_its_own_best(allowed, wins):
    effects = {"pin_memory=true": Effect(3, "other batches"), "gc=rare": Effect(1.5)}
    search = World(effects).search(allowed=allowed)
    assert best_of(search) == {"gc=rare", *["pin_memory=true"] * wins}
    assert search.best("exact").setup.labels == ["gc=rare"]


@pytest.mark.parametrize(
    ("allowed", "kept"),
    [("exact", {"empty_cache=rare"}), ("numerics", {"empty_cache=rare", "gc=rare"})],
)
def test_a_real_run_is_never_started_again_or_rewound_and_gets_only_what_it_allows(allowed, kept):
    effects = {n: Effect(2) for n in ("gc=freeze", "debug=off", "gc=rare", "empty_cache=rare")}
    world = World(effects | {"threads=1": Effect(2, "needs a start")})
    search = world.search(1e9, allowed, is_real_run=True)
    assert best_of(search) == kept and search.tally.runner.starts == 1
    assert {label for labels, _ in world.orders for label in labels} == kept
    assert not [block for _, block in world.orders if block.replay or block.checks]
    assert search.best().risk == allowed
    assert allowed == "exact" or trial_of(search, "threads=1").reason == NEEDS_A_START


def test_in_a_real_run_a_fix_that_is_well_ahead_stays_on_trial_until_it_is_proven():
    for seed in SEEDS:
        world = World({"gc=rare": Effect(1.6)}, seed, step_s=0.1, noise=0.2)
        assert best_of(world.search(1e9, is_real_run=True)) == {"gc=rare"}


def test_a_later_search_proves_what_was_kept_again_and_drops_a_gain_that_has_faded():
    world = World({"gc=rare": Effect(2), "pin_memory=true": Effect(2)})
    search = world.search(1e9, is_real_run=True)
    for effects, kept in ((world.effects, {"gc=rare", "pin_memory=true"}), ({}, set())):
        world.effects, tried, search = effects, len(search.tally.trials), search.anew()
        search.run()
        assert best_of(search) == kept and len(search.tally.trials) == tried + 1


def test_a_small_gain_gives_way_and_gets_the_time_that_is_left():
    effects = {"gc=rare": Effect(1.06, predicted=3), "debug=off": Effect(2, predicted=2)}
    search = World(effects, noise=0.08).search()
    tried = [each.fixes[-1] for each in search.tally.trials]
    assert tried[:3] == ["gc=rare", "debug=off", "gc=rare"] and best_of(search) == {*effects}


def test_a_job_with_slow_steps_that_ends_soon_gets_its_proof_within_three_minutes():
    world = World({"gc=rare": Effect(3, predicted=3)}, step_s=1, start_s=12, length_calls=60)
    assert best_of(world.search(180)) == {"gc=rare"}


def test_a_named_fix_is_the_only_one_tried():
    search = World({n: Effect(2) for n in EXACT}).search(only=[Setup({"debug": "off"})])
    assert [each.fixes for each in search.tally.trials] == [["debug=off"]]


def test_a_ceiling_that_was_beaten_is_kept_and_said_to_be():
    search = World({"gc=rare": Effect(500)}).search()
    tuning, first = tuning_of(search, "", [], is_final=True), search.tally.examined[0].report
    assert math.isfinite(first.ceiling.at_most) and tuning.ceiling == first.ceiling
    assert tuning.findings == first.findings
    assert [note for note in tuning.notes if f"figure of {first.ceiling.at_most:.2f}×" in note]
    tuning.best.speedup = first.ceiling.at_most
    assert beaten_ceiling(first, tuning.best) == []


def test_a_small_gain_gives_way_and_then_goes_on_from_its_pairs():
    effects = {"gc=rare": Effect(1.07, predicted=1.5), "debug=off": Effect(1)}
    world = World(effects, noise=0.07)
    assert world.search().best().setup.labels == ["gc=rare"]
    tried = [labels for labels, _ in world.orders]
    assert ["gc=rare"] in tried[tried.index(["debug=off"]) :]
    screenings = [n for n, block in world.orders if block.begins_comparison and n == ["gc=rare"]]
    assert len(screenings) == 1


def test_a_fix_that_is_advised_is_not_also_said_to_be_left():
    world = World({"threads=1": Effect(3, predicted=3), "gc=rare": Effect(1.5, predicted=1.5)})
    search = world.search()
    search.unsettled["gc=rare"] = Candidate(
        [Setup({"gc": "rare"})]
    )  # Alone, for the level `exact`.
    tuning = tuning_of(search, "", [], is_final=True)
    assert "gc=rare" in tuning.best.fixes and not tuning.untried
