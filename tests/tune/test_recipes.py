"""The choice of a batch size and its rate, against a made-up job on a virtual clock."""

import math
import re

import pytest

from tune.made_up_job import Effect, Learner, World
from whyidle.tune.result import tuning_of


def tuned(learner, budget_s=240, effects=None, seed=0, **others):
    world = World(effects or {}, seed, step_s=0.005, start_s=3, learner=learner, **others)
    search = world.search(budget_s, "optimisation")
    assert world.clock_s <= budget_s
    return world, tuning_of(search, "", [], is_final=True)


@pytest.mark.parametrize("steps", [4000, 10**6], ids=["short", "long"])
@pytest.mark.parametrize(
    ("exponent", "rate"), [(1, ["lr_scale=8"]), (0.5, ["lr_scale=2.83"]), (0, [])]
)
def test_the_largest_batch_that_keeps_the_loss_is_found_with_its_rate(steps, exponent, rate):
    for seed in range(5):
        world, tuning = tuned(Learner(steps, exponent=exponent), seed=seed)
        assert tuning.best.fixes == ["batch_size=64", *rate] and tuning.best.update_ratio == 8
        assert tuning.summary.startswith(
            f"About {tuning.best.run_speedup:.1f}× sooner, with the same"
        )
        assert tuning.best.run_speedup == pytest.approx(8 / 1.21, rel=0.06)
        assert tuning.batch_curve.recommended == " ".join(tuning.best.fixes)
        has_later_point = any(block.moves_snapshot for _, block in world.orders)
        assert has_later_point == (steps > 4000) == (tuning.best.run_share < 0.8)
        assert has_later_point == any("was not seen" in each for each in tuning.notes)


def test_every_arm_trains_on_the_same_number_of_samples():
    world, _ = tuned(Learner(4000))
    stretches = [(labels, block) for labels, block in world.orders if block.replay == "continued"]
    sizes = [int(labels[0].partition("=")[2]) if labels else 8 for labels, _ in stretches]
    samples = [
        size * (3 + (block.most_calls or block.timed_calls))
        for size, (_, block) in zip(sizes, stretches, strict=True)
    ]
    assert sizes.count(8) >= 2 and len(set(sizes)) >= 3
    assert max(samples) - min(samples) <= max(sizes)


@pytest.mark.parametrize("steps", [16000, 40000, 10**6])
def test_a_stretch_that_runs_far_slower_than_planned_is_cut_short(steps):
    _, tuning = tuned(Learner(steps), checks_slowdown=3)
    assert tuning.best.fixes == ["batch_size=64", "lr_scale=8"]


def test_a_recipe_that_leads_but_is_being_overtaken_is_not_recommended():
    _, tuning = tuned(Learner(9000, floor_per_ratio=0.1, sample_share=0.3), 200)
    ahead = [each for each in tuning.trials if each.loss and each.loss < each.plain_loss]
    assert any("falling more slowly" in (each.reason or "") for each in ahead)
    assert tuning.best is None


def test_where_nothing_keeps_the_loss_its_cost_is_told_and_nothing_is_recommended():
    _, tuning = tuned(Learner(4000, critical_ratio=1))
    assert tuning.best is None and tuning.patch is None
    assert re.search(
        r"=16 lr_scale=2 is about [12].\d× as fast, but its loss is 2.3", tuning.summary
    )


@pytest.mark.parametrize(("steps", "is_kept"), [(10**6, True), (4000, False)])
def test_a_lag_at_first_is_excused_only_in_a_run_that_is_long_enough_to_hide_it(steps, is_kept):
    _, tuning = tuned(Learner(steps, lag_samples=8000))
    assert bool(tuning.best) == is_kept


@pytest.mark.parametrize(
    ("learner", "words"),
    [
        (Learner(counted_in=None), "If it is counted in epochs, or you divide"),
        (Learner(counted_in="updates", can_shorten=False), "If you divide"),
    ],
)
def test_a_recipe_that_could_lengthen_the_run_is_told_by_cases_and_withheld(learner, words):
    _, tuning = tuned(learner)
    assert tuning.best is None and tuning.patch is None and "is faster, but" in tuning.summary
    (note,) = (each for each in tuning.notes if words in each)
    assert "by 8, it ends 6." in note and "it takes 1.2× as long" in note


@pytest.mark.parametrize(("steps", "is_repaid"), [(17000, False), (10**6, True)])
def test_a_one_off_cost_is_charged_to_the_run(steps, is_repaid):
    effects = {"compile=true": Effect(2, one_off_s=45)}
    _, tuning = tuned(Learner(steps, sample_share=1), 600, effects)
    trial = next(each for each in tuning.trials if each.fixes == ["compile=true"])
    run_s = 0.005 * steps
    assert math.isclose(trial.run_speedup, run_s / (run_s / 2 + 45), rel_tol=0.1)
    assert (tuning.best is trial) == is_repaid == (trial.reason is None)


@pytest.mark.parametrize(("epochs", "is_repaid"), [(3, False), (20, True)])
def test_filling_the_cache_is_charged_for_every_example(epochs, is_repaid):
    learner = Learner(3200 * epochs, examples=25600, sample_share=1)
    _, tuning = tuned(learner, 600, {"cache=true": Effect(2)}, storing_ns=2 * 10**6)
    trial = next(each for each in tuning.trials if each.fixes == ["cache=true"])
    run_s = 0.005 * learner.steps
    first_epoch_s = 3200 * 0.005 / 2 + 25600 * 0.002
    assert math.isclose(trial.run_speedup, run_s / (run_s / 2 + first_epoch_s), rel_tol=0.1)
    assert (tuning.best is trial) == is_repaid


def test_each_new_start_fills_the_cache_before_it_is_timed():
    effects = {"cache=true": Effect(2, filling_calls=32)}
    world = World(effects, step_s=0.05, learner=Learner(sample_share=1), length_calls=70)
    search = world.search(600, "exact")
    assert search.tally.runner.starts > 3
    assert search.best().gain.speedup == pytest.approx(2, rel=0.08)


@pytest.mark.parametrize("budget_s", [15, 30, 45, 60, 90])
def test_a_short_budget_recommends_no_batch_whose_loss_was_not_seen(budget_s):
    _, tuning = tuned(Learner(10**6, critical_ratio=2), budget_s)
    assert tuning.best is None or tuning.best.fixes == ["batch_size=16", "lr_scale=2"]


def test_with_little_time_a_smaller_batch_comes_before_other_rates():
    learner = Learner(4000, exponent=0.5, critical_ratio=4)
    for budget_s in (170, 180, 190):
        world = World({}, step_s=0.005, start_s=12, learner=learner)
        assert world.search(budget_s, "optimisation").best().setup.update_ratio >= 2
