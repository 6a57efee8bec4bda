"""The judgement of results, on made-up histories."""

import math
import random

import pytest

from whyidle.compare.history import History
from whyidle.compare.results import agreement
from whyidle.model.fingerprints import Arrays, Sketch, StepPrint, Weights

STEPS = range(1, 301)


def history(error=lambda step: 0, *, samples=8, rate=0.1, steps=STEPS, seed=0, update=1, low=False):
    """Its loss falls with noise, and is off by a share that `error` gives."""
    chance, made = random.Random(seed), History(has_low_precision=low)
    for step in steps:
        loss = (1 + 2 / step**0.5 + chance.gauss(0, 0.05)) * (1 + error(step))
        made.steps[step] = StepPrint(step, samples, loss, seed, {"lr": rate})
    for step in (2, 5):
        made.weights[step] = [Weights((4, 4), False, [n + step * update / 100 for n in range(16)])]
    return made


def rounding(step):
    return min(1e-7 * 1.15**step, 0.02) * math.sin(step)


def with_batches(made, value_at):
    made.batches = [
        Arrays(step, [Sketch("", (8,), 1, 1, 1), Sketch("", (8,), *[value_at(step)] * 3)])
        for step in STEPS
    ]
    return made


def test_the_same_losses_are_identical():
    assert agreement(history(), history()).results == "identical"


def test_rounding_may_grow_until_only_the_mean_counts():
    found = agreement(history(), history(rounding))
    assert found.results == "close" and 50 < found.drifted_at < 100


@pytest.mark.parametrize(
    ("new", "step", "what"),
    [
        (history(lambda step: 1e-4), 1, "losses"),
        (history(lambda step: 1e-4 * (step >= 250)), 250, "losses"),
        (history(lambda step: rounding(step) + 0.01 * (step >= 30)), 30, "losses"),
        (history(lambda step: rounding(step) + 0.5 * (step >= 120)), 151, "losses"),
        (history(rounding, update=1.1), 5, "weights"),
        (history(rounding, rate=0.11), 1, "optimizer"),
        (history(lambda step: 0.01, samples=7), 1, "size"),
        (history(seed=1), 1, "draws"),
        (history(lambda step: math.inf if step > 6 else 0), 7, "losses"),
    ],
)
def test_a_fault_is_found_at_its_step(new, step, what):
    found = agreement(history(), new)
    assert (found.results, found.difference.step, found.difference.what) == (
        "different",
        step,
        what,
    )


def test_low_precision_rounds_more():
    assert agreement(history(), history(lambda step: 2e-3, low=True)).results == "close"
    assert agreement(history(), history(lambda step: 0.05, low=True)).results == "different"


def test_other_batches_from_a_later_step_are_no_rounding_even_in_16_bits():
    old = with_batches(history(low=True), lambda step: step)
    new = with_batches(history(lambda step: 1e-3 * (step > 8), low=True), lambda step: min(step, 8))
    assert agreement(old, new).difference.step == 9


def test_a_sum_for_a_mean_is_excused_only_if_the_weights_move_alike():
    assert agreement(history(), history(lambda step: 7)).results != "different"
    assert agreement(history(), history(lambda step: 7, update=8)).results == "different"


def test_batches_explain_a_difference_and_make_none_by_themselves():
    old = with_batches(history(), lambda step: step)
    other_form = agreement(old, with_batches(history(), lambda step: 2 * step))
    assert (other_form.results, other_form.batches_differ_at) == ("identical", 1)
    wrong = with_batches(history(lambda step: 0.01 * (step > 3)), lambda step: min(step, 2))
    message = agreement(old, wrong).difference.message
    assert message == "the batches differ from step 3, in their second tensor"


def test_the_same_samples_in_another_order_are_named_so():
    old, new = history(), history(seed=1)
    with_batches(old, lambda step: step), with_batches(new, lambda step: 301 - step)
    assert agreement(old, new).difference.what == "order"


def test_a_job_that_ends_sooner_differs():
    new = history(steps=range(1, 200))
    assert agreement(history(), new).results == "identical"
    new.has_ended = True
    assert agreement(history(), new).difference.step == 200


@pytest.mark.parametrize(
    ("new", "results"),
    [
        (history(seed=2), "close"),
        (history(lambda step: 0.3, seed=2), "different"),
        (history(seed=2, samples=7), "different"),
    ],
)
def test_a_job_that_does_not_repeat_itself_is_judged_by_its_spread(new, results):
    found = agreement(history(), new, repeat=history(seed=1))
    assert (found.results, found.repeats) == (results, False)


def test_nothing_seen_is_no_agreement():
    assert agreement(History(), History()).results is None


def test_a_short_repeat_excuses_nothing():
    doubled = history(lambda step: rounding(step) + (step >= 200))
    assert agreement(history(), doubled, history(steps=range(1, 170))).results == "different"
    old, new, repeat = (history(steps=range(1, 9), seed=n) for n in range(3))
    assert agreement(old, new, repeat).results is None


def with_outputs(made, *values, width=4):
    made.outputs = [Arrays(50, [Sketch("", (8, width), n, n * n, n)]) for n in values]
    return made


def test_outputs_count_in_any_order_and_only_where_they_can_be_matched():
    old = with_outputs(history(), 1, 2)
    assert agreement(old, with_outputs(history(), 2, 1)).results == "close"
    assert agreement(old, with_outputs(history(), 1, 2.01)).difference.what == "outputs"
    assert agreement(old, with_outputs(history(), 1, 9, width=3)).has_unmatched_outputs


def test_a_random_evaluation_leaves_the_losses_to_be_compared():
    new = with_outputs(history(lambda step: 0.1 * (step >= 120)), 2)
    found = agreement(with_outputs(history(), 1), new, repeat=with_outputs(history(), 3))
    assert (found.difference.step, found.has_unmatched_outputs) == (120, True)


def test_other_weights_at_the_end_are_no_rounding():
    old, new = history(), history()
    old.checksums, new.checksums = ({(5, False): 1, (300, True): n} for n in (2, 3))
    assert "once the job has ended" in agreement(old, new).difference.message
