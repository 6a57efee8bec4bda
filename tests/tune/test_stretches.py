"""Stretches of training in real jobs: what they train on, and what their losses are of."""

import json

import pytest

from tune.test_switching import LOOP, START, change
from whyidle.model.plan import Block
from whyidle.tune.runner import WARM_UP

CONTINUED = Block(0, 150, checks=True, replay="continued", held_examples=32)
NOTING = """
    rows, log = torch.arange(256.0)[:, None].expand(-1, 4) / 256, open("log", "a", buffering=1)
    model[1] = torch.nn.BatchNorm1d(8)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.99)

    def after_step():
        weight = model[0].weight.sum().item()
        print(json.dumps([(256 * batch[:, 0]).tolist(), model[1].training, weight]), file=log)
        scheduler.step()
        model.train()
"""


def test_examples_that_are_set_aside_are_never_trained_on_at_any_batch_size(evaluation, shell):
    tried, seen = evaluation(START, NOTING, LOOP), []
    runner, plain = tried.tally.runner, tried.examined.baseline.setup
    for setup, held_calls in ((plain, 8), (plain.plus(change("batch_size=16")), 2)):
        runner.start(setup, WARM_UP)
        trained = runner.go_on(setup, CONTINUED)
        held = runner.go_on(
            setup, Block(1, held_calls, checks=True, replay="held", held_examples=32)
        )
        steps = [json.loads(each) for each in (shell.folder / "log").read_text().splitlines()]
        examples = [
            {example for batch, *_ in some for example in batch}
            for some in (steps[-149 - held_calls : -held_calls - 1], steps[-held_calls:])
        ]
        assert list(map(len, examples)) == [224, 32] and examples[0].isdisjoint(examples[1])
        assert held.facts.is_set_aside and not trained.facts.is_set_aside
        assert steps[-held_calls - 2][1] and not any(
            is_training for _, is_training, _ in steps[-held_calls:]
        )
        assert trained.facts.rates[-1] == pytest.approx(0.01 * 0.99**152)
        seen.append(examples[1])
    assert seen[0] == seen[1]


def test_branches_begin_at_the_later_point(evaluation):
    tried = evaluation(START, LOOP)
    runner, plain = tried.tally.runner, tried.examined.baseline.setup
    early, _, late, again = (
        runner.go_on(plain, Block(settle, calls, checks=True, replay=replay, moves_snapshot=moves))
        for settle, calls, replay, moves in (
            (2, 10, "train", False),
            (0, 400, "continued", False),
            (2, 10, "train", True),
            (2, 10, "train", False),
        )
    )
    assert list(late.losses) == list(again.losses) and late.losses.mean() < early.losses.mean() / 5


SCALED = """
    import sys, torch
    torch.manual_seed(0)
    model, scale = torch.nn.Linear(4, 1), float(sys.argv[1])
    groups = [{"params": [model.weight], "lr": 0.01 * scale}, {"params": [model.bias]}]
    optimizer = torch.optim.AdamW(groups, 0.002 * scale)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    for step in range(20):
        optimizer.zero_grad()
        (model(torch.randn(8, 4)) - 1).square().mean().backward()
        optimizer.step()
        scheduler.step()
    print(scheduler.get_last_lr()[0] / scale, model.bias.item(), *model.weight[0].tolist())
"""
SCALED_IN_KERAS = """
    import os, sys
    os.environ["KERAS_BACKEND"] = "jax"
    import keras, numpy as np
    keras.utils.set_random_seed(0)
    model, scale = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)]), float(sys.argv[1])
    rate = keras.optimizers.schedules.ExponentialDecay(0.01 * scale, 1, 0.9)
    model.compile(keras.optimizers.AdamW(rate, weight_decay=0.5), "mse")
    model.fit(np.random.randn(160, 4), np.ones(160), 8, verbose=0)
    print(float(model.optimizer.learning_rate) / scale, *model.get_weights()[0][:, 0])
"""


@pytest.mark.parametrize("source", [SCALED, SCALED_IN_KERAS], ids=["torch", "keras"])
def test_lr_scale_trains_as_the_same_rates_by_hand_do_and_the_job_sees_its_own(shell, source):
    shell.write('fixes = ["lr_scale=2.5"]', name="whyidle.toml")
    job = shell.write(source)
    applied = shell.python(job, 1, flags=["--light", "--apply", "whyidle.toml"])
    assert "In force: lr_scale=2.5." in applied.report["notes"]
    by_hand = shell.python(job, 2.5, flags=["--light"])
    ours, theirs = ([*map(float, each.stdout.split())] for each in (applied, by_hand))
    assert ours == pytest.approx(theirs, rel=1e-4) and len(ours) > 4
