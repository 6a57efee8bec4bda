"""Jobs that are no plain training loop: inference, reinforcement learning, sweeps and start-up."""

import sys

import pytest
from planted import BY_HAND, RECORDINGS, TINY, WITH_OPTIMIZER
from traces import explained

from whyidle.model.plan import Setup

ENCODER = """
    import sys, time, torch
    from torch import nn
    torch.manual_seed(0)
    parts = [nn.Embedding(99, 16), nn.Linear(16, 99)]
    model = nn.Sequential(*parts).eval()
    torch.set_grad_enabled(False)
"""


@pytest.mark.parametrize("call", ["model(ids)", "parts[1](parts[0](ids))", "model(input=ids)"])
def test_each_call_of_a_model_that_is_not_trained_is_a_step(shell, call):
    loop = f"""
        for ids in torch.randint(99, (90, 6, 5)):
            {call}
    """
    outcome = shell.script(ENCODER, loop)
    rates = outcome.report["throughput"]
    assert rates["step"] == "call" and rates["batch_size"] == 6
    assert rates["steps"] == 90 + call.startswith(
        "parts"
    )  # Until the larger part has shown itself.
    assert "compute" in outcome.report["devices"][0]["ledger"]["causes_ms"]


@pytest.mark.parametrize("given", ["ids[:, -1:] if length else ids", "ids"])
def test_generating_counts_new_tokens_and_whole_sequences(shell, given):
    loop = f"""
        for _ in range(12):
            ids = torch.randint(99, (3, 7))
            for length in range(10):
                ids = torch.cat([ids, model({given}).argmax(-1)[:, -1:]], 1)
    """
    outcome = shell.script(ENCODER, loop, flags=["--light"])
    assert (outcome.report["throughput"]["step"], outcome.report["throughput"]["steps"]) == (
        "token",
        120,
    )
    assert outcome.per_step("tokens_per_s") == pytest.approx(3, rel=0.05)
    assert outcome.per_step("samples_per_s") == pytest.approx(0.3, rel=0.15)


def test_texts_that_are_sorted_by_length_are_not_generated(shell):
    loop = """
        for length in [*range(5, 15), *[15] * 20]:
            model(torch.randint(99, (6, length)))
    """
    rates = shell.script(ENCODER, loop, flags=["--light"]).report["throughput"]
    assert (rates["step"], rates["batch_size"]) == ("call", 6)


@pytest.mark.parametrize(
    ("sample", "size"), [("torch.randint(99, (1, 40))", 8), ("torch.randn(1, 16)", 32)]
)
def test_a_cpu_is_promised_little_from_batching_texts(shell, sample, size):
    loop = f"""
        sample = {sample}
        layers = [each for _ in range(20) for each in (nn.Linear(16, 16), nn.ReLU())]
        model = nn.Sequential(*parts[: not sample.is_floating_point()], *layers).eval()
        for _ in range(300):
            model(sample)
    """
    (finding, *_) = shell.script(ENCODER, loop).report["findings"]
    assert finding["rule"] == "per-sample-loop" and f"such as {size}," in finding["advice"][0]
    assert ("by length" in finding["advice"][-1]) == (size == 8)
    assert not (size == 8 and finding["estimated"])


def test_a_lazy_model_is_counted_and_can_be_traced_without_warnings(shell):
    job = """
        import warnings
        model = nn.Sequential(nn.Embedding(99, 16), nn.LazyLinear(4))
        for ids in torch.randint(99, (30, 6, 5)):
            model(ids)
        warnings.simplefilter("error", torch.jit.TracerWarning)
        from torch.jit._trace import trace  # torch 2.16 no longer exports it.
        trace(model, ids, check_trace=False)
    """
    assert shell.script(ENCODER, job, flags=["--light"]).report["throughput"]["steps"] == 30


@pytest.mark.slow
def test_a_helper_that_only_calls_a_model_does_not_end_the_job(shell):
    job = """
        import subprocess, sys
        helper = "import torch; m = torch.nn.Linear(2, 2); [m(torch.ones(3, 2)) for _ in range(99)]"
        subprocess.run([sys.executable, "-c", helper], check=True)
        while True:
            step()
    """
    rates = shell.script(WITH_OPTIMIZER, job, flags=["--light", "--steps", "25"]).report[
        "throughput"
    ]
    assert (rates["step"], rates["steps"]) == ("update", 25)


@pytest.mark.slow
def test_a_window_that_the_last_step_leaves_open_does_not_fill_the_memory(shell):
    job = """
        ids = torch.randint(99, (6, 5))
        while not torch.autograd._profiler_enabled():
            model(ids)
        model(ids)
        give_up_s = time.monotonic() + 60
        while torch.autograd._profiler_enabled():
            assert time.monotonic() < give_up_s
            for _ in range(1000):
                ids.sum()
    """
    assert shell.script(ENCODER, job).report["throughput"]["step"] == "call"


def test_calls_before_training_are_start_up_and_do_not_count_towards_the_limit(shell):
    job = """
        with torch.no_grad():
            for _ in range(50):
                model(x[:3])
        while True:
            step()
    """
    rates = shell.script(BY_HAND, job, flags=["--steps", "25"]).report["throughput"]
    assert (rates["step"], rates["steps"], rates["batch_size"]) == ("update", 25, 16)


def test_a_jax_function_that_takes_no_gradients(shell):
    job = """
        import jax, numpy as np
        weights, predict = np.ones((64, 64), "float32"), jax.jit(lambda w, x: x @ w)
        for _ in range(30):
            predict(weights, np.ones((7, 64), "float32")).block_until_ready()
    """
    rates = shell.script(job, flags=["--light"]).report["throughput"]
    assert (rates["step"], rates["steps"], rates["batch_size"]) == ("call", 30, 7)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (Setup({"autocast": "bf16"}), None),
        (Setup({"workers": "1"}), None),
        (Setup(flags={"flag": "other"}), "its outputs differ"),
    ],
)
@pytest.mark.long
def test_trials_of_inference_compare_outputs(evaluation, change, said):
    job = """
        data = torch.randint(99, (400, 5))
        parts[1].bias += sys.argv[1] == "other"
        for _ in range(3):
            for ids in torch.utils.data.DataLoader(data, 4):
                model(ids)
                time.sleep(0.002)
    """
    trying = evaluation(ENCODER, job)
    entry = trying.screen(change)
    objection = trying.checks.objection(entry)
    assert said in objection if said else objection is None
    assert said or entry.trial.risk == ("exact" if "workers" in change.fixes else "numerics")


def test_a_rollout_is_split_and_its_rate_is_the_environments():
    report = explained(RECORDINGS / "rollout_stall.whyidle")
    rates, evidence = report.throughput, report.findings[0].evidence
    assert (evidence["environments"], evidence["calls_per_turn"]) == (8, 64)
    assert evidence["environment_share"] > 0.7
    assert rates.samples_per_s * rates.step_ms / 1000 == pytest.approx(512 / 24)


@pytest.mark.parametrize("rows", ["x", "x + torch.rand(())"])
def test_evaluating_one_sample_at_a_time_is_no_rollout(shell, rows):
    """Neither on the training set, which is trained on, nor on rows that are new each time."""
    job = f"""
        import time
        for _ in range(6):
            with torch.no_grad():
                for row in {rows}:
                    time.sleep(0.002)
                    model(row[None])
            for _ in range(10):
                step()
    """
    assert shell.script(WITH_OPTIMIZER, job, flags=["--light"]).rules == ["evaluation-stall"]


def test_a_sweep_an_unfreezing_and_a_new_batch_size_are_judged_apart(shell):
    job = """
        import time
        def train(steps, size, pause_s):
            for _ in range(steps):
                model(x[:size]).mean().backward()
                optimizer.step()
                time.sleep(pause_s)
        for first in (True, False):
            model = nn.Sequential(nn.Linear(8, 8).requires_grad_(first), nn.Linear(8, 1))
            optimizer = torch.optim.SGD(model.parameters(), 0.01)
            train(25, 4, 0.001 if first else 0.02)
        model.requires_grad_()
        train(20, 4, 0.001)
        train(30, 16, 0.001)
    """
    report = shell.script(TINY, job, flags=["--light"]).report
    phases = [(each["change"], each["steps"], each["batch_size"]) for each in report["phases"]]
    assert phases == [
        (None, 25, 4),
        ("model", 25, 4),
        ("trained weights", 20, 4),
        ("batch size", 30, 16),
    ]
    assert report["throughput"]["steps"] == 100 and report["phases"][1]["is_reported"]
    assert report["throughput"]["step_ms"] == report["phases"][1]["step_ms"] >= 20


def test_start_up_is_divided(shell):
    shell.write("import time; time.sleep(0.6)", name="heavy.py")
    job = """
        import time, heavy
        def read_corpus():
            time.sleep(0.6)
        def build_model():
            time.sleep(0.6)
        read_corpus()
        build_model()
        for _ in range(9):
            step()
    """
    report = shell.script(BY_HAND, job, flags=["--light"]).report
    parts_s = report["startup"]["parts_s"]
    assert sum(parts_s.values()) == pytest.approx(report["throughput"]["startup_s"], abs=0.01)
    assert min(parts_s[each] for each in ("imports", "data", "model")) > 0.3


def test_a_call_that_holds_the_gil_is_sampled_on_its_own_line(shell):
    """The sampler dawdles over each line of its Python, so the job takes the GIL back."""
    job = """
        import _thread, sys
        from functools import partial
        from whyidle.probe.core.stacks import look_after
        halt, main = _thread.allocate_lock(), _thread.get_ident()
        lines, numbers = [], [0.5] * 2000000
        def dawdle(*_):
            sum(range(2000))
            return dawdle
        def sample():
            sys.settrace(dawdle)
            while True:
                lines.append(look_after(partial(halt.acquire, True, 0.003), main)[1][0][2])
        halt.acquire()
        sys.setswitchinterval(1e-6)
        _thread.start_new_thread(sample, ())
        while len(lines) < 30:
            total, line = sum(numbers), sys._getframe().f_lineno
            for _ in range(10000):
                total += 1
        print(lines[:30].count(line))
    """
    assert int(shell.execute(sys.executable, shell.write(job)).stdout) >= 18


def test_memory_that_keeps_growing(shell):
    # In a thread, since a virtual machine can take ever longer over new pages, which slows a step.
    job = """
        import threading, time
        kept = []
        def keep():
            for _ in range(60):
                kept.append(torch.ones(3500000))
                time.sleep(0.08)
        threading.Thread(target=keep).start()
        while len(kept) < 60:
            step()
            time.sleep(0.06)
    """
    (finding,) = shell.script(BY_HAND, job, flags=["--light"]).report["findings"]
    assert (finding["rule"], finding["evidence"]["memory"]) == ("slowdown", "host")


COUNTED = {
    "time first": ("words(torch.randint(9, (35, 20)))", 20),
    "an action, then a batch": ("torch.no_grad()(model)(x[0]); y = model(x)", 16),
    "boxes before pictures": (
        "loaded(dict(boxes=torch.ones(11), pixels=torch.ones(4, 1, 2, 2)), 4)",
        4,
    ),
    "sparse": (
        "loaded((torch.randint(9, (2, 999)).sort(descending=True)[0], torch.ones(999)), None)",
        16,
    ),
}


@pytest.mark.parametrize("name", COUNTED)
def test_samples_are_those_of_the_batch(shell, name):
    forward, size = COUNTED[name]
    job = f"""
        class Words(nn.Module):
            def __init__(self):
                super().__init__()
                self.embed, self.rnn = nn.Embedding(9, 4), nn.GRU(4, 4)
            def forward(self, ids):
                return self.rnn(self.embed(ids))[0]
        words, loaders = Words(), []
        def loaded(batch, size):
            loaders[:] = loaders or [iter(DataLoader(range(999), size, collate_fn=lambda _: batch))]
            next(loaders[0])
            return model(x)
        for _ in range(20):
            y = {forward}
            y.mean().backward()
            optimizer.step()
    """
    assert (
        shell.script(WITH_OPTIMIZER, job, flags=["--light"]).report["throughput"]["batch_size"]
        == size
    )


@pytest.mark.cold
@pytest.mark.parametrize(
    ("start", "said"), [("PYTHONPATH=. {}", "PYTHONPATH was replaced"), ("{} -I", "its option -I")]
)
def test_a_python_without_the_probe_is_named_while_it_runs(shell, start, said):
    outcome = shell.run(
        "sh", "-c", start.format(sys.executable) + " -c 'import time; time.sleep(3.5)'"
    )
    assert said in outcome.stderr.splitlines()[0]
