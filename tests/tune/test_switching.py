"""Fixes that go on and off inside one running job, and what their blocks are worth."""

import json

import pytest
from planted import REPLICAS

from whyidle.model.plan import Block, Setup
from whyidle.tune import confirmation
from whyidle.tune import runner as runners
from whyidle.tune.examination import Baseline
from whyidle.tune.proving import Proving

START = """
    import gc, itertools, json, os, sys, time, torch
    from torch.utils.data import DataLoader

    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 1))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    rows, options, epochs, fetch_s = torch.randn(4000, 4), {}, 10**6, 0
    after_step = after_epoch = lambda: None

    def collate(batch):
        time.sleep(fetch_s)
        return torch.stack(batch)
"""
LOOP = """
    loader = DataLoader(rows, options.pop("batch_size", 4), True, collate_fn=collate, **options)
    for epoch in range(epochs):
        for batch in loader:
            optimizer.zero_grad()
            (model(batch)[:, 0] - batch[:, 0].abs()).square().mean().backward()
            optimizer.step()
            after_step()
        after_epoch()
"""


def change(text):
    return Setup(dict(each.split("=") for each in text.split()))


def proven(tried, text):
    entry = tried.screen(change(text))
    Proving(tried).prove([entry], 100)
    return entry.trial


def test_each_switch_turns_on_and_off_again_in_one_start(evaluation, shell):
    tried = evaluation(
        START,
        """
        torch.autograd.set_detect_anomaly(True)
        seen, fused = {}, torch._fused_adam_
        model[0].register_forward_hook(lambda _, __, out: seen.update(type=str(out.dtype)))
        torch._fused_adam_ = lambda *a, **k: seen.update(fused=True) or fused(*a, **k)
        def collate(batch):
            return torch.stack(batch).index_fill(1, torch.tensor(3), float(os.getpid() == pid))
        def after_step():
            seen.update(threads=torch.get_num_threads(), frozen=gc.get_freeze_count() > 0)
            seen.update(size=len(batch), here=bool(batch[0, 3]), debug=torch.is_anomaly_enabled())
            open("seen", "w").write(json.dumps(seen))
            seen.clear()
        pid = os.getpid()
        """,
        LOOP,
    )
    runner, plain = tried.tally.runner, tried.examined.baseline.setup
    fixes = (
        "threads=2 autocast=bf16 fused_optimizer=true gc=freeze batch_size=8 workers=1 debug=off"
    )
    off = {"type": "torch.float32", "threads": 1, "frozen": False, "size": 4}
    on = {"type": "torch.bfloat16", "threads": 2, "frozen": True, "size": 8, "fused": True}
    for is_on in (True, False, True, False):
        block = runner.run(plain.plus(change(fixes)) if is_on else plain, Block(2, 4))
        expected = (on if is_on else off) | dict.fromkeys(("here", "debug"), not is_on)
        assert json.loads((shell.folder / "seen").read_text()) == expected
        assert block.work.samples == 4 * expected["size"] and not block.obstacles
    assert runner.starts == 1


EVERY_FIX = (
    "workers=1 prefetch=3 persistent_workers=true pin_memory=true batch_size=8 threads=2 debug=off "
    "gc=freeze empty_cache=rare fused_optimizer=true tf32=true cudnn_benchmark=true compile=true "
    "cuda_graph=true autocast=fp16"
)


def test_fixes_that_are_off_leave_nothing_patched(evaluation, shell):
    looking = """
        import functools, multiprocessing, torch._functorch.config as config
        torch.compile = functools.partial(torch.compile, backend="eager")
        def after_step():
            if os.path.exists("look"):
                modules = [m for n, m in list(sys.modules.items()) if n.startswith(("torch", "gc"))]
                owners = [m for m in modules if type(m) is type(sys)]
                kinds = {v for m in owners for v in vars(m).values() if issubclass(type(v), type)}
                ours = sorted(
                    f"{getattr(owner, '__name__', 'model')}.{name} {id(value)}"
                    for owner in (*owners, *kinds, model)
                    for name, value in list(vars(owner).items())
                    if type(value) is type(collate) and "/probe/" in value.__code__.co_filename
                )
                settings = [torch.get_num_threads(), gc.get_freeze_count() > 0]
                settings += [config.donated_buffer, len(multiprocessing.active_children())]
                settings += [torch.backends.cudnn.benchmark, torch.backends.cuda.matmul.allow_tf32]
                json.dump([*ours, repr(settings)], open("seen", "w"))
    """
    tried = evaluation(START, looking, LOOP)
    runner, plain, seen = tried.tally.runner, tried.examined.baseline.setup, []
    for setup in (plain, plain.plus(change(EVERY_FIX)), plain):
        runner.run(setup, Block(1, 2))
        shell.write("", name="look")
        runner.run(setup, Block(0, 1))
        (shell.folder / "look").unlink()
        seen.append(set(json.loads((shell.folder / "seen").read_text())))
    assert seen[0] == seen[2] and len(seen[1] - seen[0]) >= 8 and runner.starts == 1


def test_a_setting_that_the_compiler_guards_on_is_not_switched_in_a_compiled_job(evaluation):
    tried = evaluation(START, 'model = torch.compile(model, backend="eager")', LOOP)
    assert tried.tally.runner.needs_a_start == {"accumulation", "threads", "tf32"}


def test_the_jobs_epochs_keep_their_length(evaluation, shell):
    counting = """
        rows, steps = rows[:40], itertools.count(1)
        options = {"num_workers": 1, "persistent_workers": True}
        after_step = steps.__next__
        def after_epoch():
            print(next(steps), file=open("epochs", "a"), flush=True)
    """
    tried = evaluation(START, counting, LOOP)
    tried.screen(change("batch_size=16"))
    ends = list(map(int, (shell.folder / "epochs").read_text().split()))
    assert len(ends) > 8 and ends == list(range(11, ends[-1] + 1, 11))


def test_batches_that_workers_built_beforehand_earn_nothing(evaluation):
    """Once the step is quick the worker sets the pace, but its queue is full at each switch."""
    slow = """
        options, fetch_s = {"num_workers": 1, "prefetch_factor": 8}, 0.04
        after_step = lambda: time.sleep(0.08 * (torch.get_num_threads() == 1))
    """
    tried = evaluation(START, slow, LOOP)
    runner, plain = tried.tally.runner, tried.examined.baseline.setup
    for setup in (plain.plus(change("threads=2")), plain):
        runner.run(setup, Block(1, 10))
    block = runner.run(plain.plus(change("threads=2")), Block(1, 12))
    assert block.result.took_ns < 0.75e9 * block.timed_s and block.step_s > 0.032


@pytest.mark.slow
def test_workers_that_start_slowly_are_charged_for_each_short_epoch(evaluation):
    short = """
        rows, fetch_s = rows[:24], 0.01
        options = {"worker_init_fn": lambda _: time.sleep(0.4)}
    """
    trial = evaluation(START, short, LOOP).screen(change("workers=2")).trial
    assert trial.outcome == "slower" and trial.speedup < 0.4


def test_evaluation_that_no_block_meets_still_dilutes_the_gain(evaluation):
    pausing = """
        fetch_s, steps = 0.01, itertools.count(1)
        def after_step():
            if next(steps) % 20 == 0:
                with torch.no_grad():
                    for _ in range(2):
                        model.eval()(rows)
                        time.sleep(0.2)
                    model(rows)
                model.train()
    """
    entry = evaluation(START, pausing, LOOP).screen(change("batch_size=16"))
    assert entry.ratio > 2.5 and 1 < entry.trial.speedup < 1.8


@pytest.mark.slow
def test_a_job_that_ends_is_started_again_and_the_evidence_is_kept(evaluation):
    short = """
        rows, epochs = rows[:500], 1
        after_step = lambda: time.sleep(0.01 + 0.03 * torch.is_anomaly_enabled())
        torch.autograd.set_detect_anomaly(True)
    """
    tried = evaluation(START, short, LOOP)
    trial = proven(tried, "debug=off")
    assert (trial.outcome, trial.risk) == ("faster", "exact") and tried.tally.runner.starts > 1
    assert trial.speedup > 1.5 and trial.interval[0] > 1


def test_a_switch_that_crashes_the_job_costs_one_start(evaluation):
    fragile = "after_step = lambda: torch.get_num_threads() == 1 or os.abort()"
    tried = evaluation(START, fragile, LOOP)
    crashed, next_one = (tried.screen(change(each)).trial for each in ("threads=2", "gc=freeze"))
    assert crashed.outcome == "failed" and "exit code" in crashed.reason
    assert next_one.speedup and tried.tally.runner.starts == 2


def test_a_long_evaluation_is_no_hang(evaluation, monkeypatch):
    monkeypatch.setattr(runners, "LEAST_PATIENCE_S", 1)
    monkeypatch.setattr(runners, "PATIENCE", 0.01)
    pausing = """
        steps = itertools.count(1)
        def after_step():
            if next(steps) == 40:
                with torch.no_grad():
                    model.eval()(rows)
                    time.sleep(2.5)
                    model(rows)
                model.train()
    """
    tried = evaluation(START, pausing, LOOP)
    assert tried.tally.runner.run(tried.examined.baseline.setup, Block(1, 30)).paused_s > 2


def test_ranks_switch_at_the_same_step_whatever_their_clocks_say(evaluation, shell):
    loop = """
        import time
        log = open(f"rank{rank}", "w", 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        while True:
            print(torch.get_num_threads(), file=log)
            replica(torch.randn(2, 4)).sum().backward()
            time.sleep(0.01 * rank)
            optimizer.step()
    """
    tried = evaluation(REPLICAS, loop)
    assert tried.screen(change("threads=2")).latest.result.world_size == 2
    first, second = ((shell.folder / f"rank{rank}").read_text() for rank in (0, 1))
    assert first == second and "2\n1" in first and tried.tally.runner.starts == 1


def test_a_fix_that_breaks_the_start_of_the_job_is_not_confirmed(evaluation):
    fragile = """
        steps = itertools.count()
        after_step = lambda: next(steps) or torch.get_num_threads() == 1 or sys.exit(3)
    """
    tried = evaluation(START, fragile, LOOP)
    entry = tried.screen(change("threads=2"))
    assert not entry.is_out
    winner = Baseline(entry.setup, entry=entry)
    assert "exit code 3" in confirmation.objection(tried.tally.runner, tried.examined, winner)


@pytest.mark.parametrize("backend", ["tensorflow", "jax"])
@pytest.mark.slow
def test_keras_changes_its_batch_size_and_compares_learning_in_one_start(
    evaluation, shell, backend
):
    shell.env["KERAS_BACKEND"] = backend
    fitting = """
        import time, keras, numpy as np
        x = np.random.default_rng(0).normal(size=(8192, 4)).astype("float32")
        layer = keras.layers.Dense(1, kernel_initializer="ones")
        model = keras.Sequential([keras.Input((4,)), layer])
        model.compile(keras.optimizers.SGD(0.02), "mse")
        model.fit(x, -x.sum(1), 8, epochs=10**6, verbose=0)
    """
    tried = evaluation(fitting)
    runner, plain = tried.tally.runner, tried.examined.baseline.setup
    entry = tried.screen(change("batch_size=64"))
    assert [block.per_step("samples") for block in entry.screening[-1]] == [8, 64]
    held, losses = Block(2, 4, checks=True, replay="held"), []
    for setup, calls in ((entry.setup, 60), (plain, 4), (entry.setup, 60)):
        runner.run(setup, Block(2, calls, checks=True, replay="train"))
        losses.append(runner.run(plain, held).losses.mean())
    assert losses[1] > 5 * max(losses[0], losses[2]) and runner.starts == 1


def test_tokens_are_not_counted_two_ways(evaluation):
    """Batches of 8 show the padding, and those of 32 hide it."""
    words = """
        import sys, time, torch
        size = 8 if sys.argv[1] == "plain" else 32
        model = torch.nn.Sequential(torch.nn.Embedding(27, 8), torch.nn.Linear(8, 1))
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        words = torch.randint(1, 27, (90000, 16))
        words[:, 5:] = 0 if size == 8 else words[:, 5:]
        for batch in torch.utils.data.DataLoader(words, size):
            time.sleep(0.001 * len(batch))
            model(batch).square().mean().backward()
            optimizer.step()
    """
    entry = evaluation(words).screen(Setup(flags={"flag": "large"}))
    plain, large = entry.screening[0]
    assert large.rate_per_s("tokens") > 2.5 * plain.rate_per_s("tokens")
    assert entry.trial.unit == "samples"
    assert entry.trial.speedup == pytest.approx(
        large.rate_per_s("samples") / plain.rate_per_s("samples"), abs=0.001
    )
