"""A watched job computes the same numbers, and survives what the profiler could do to it."""

import json
import sys

import pytest
from planted import TINY, WITH_OPTIMIZER

pytestmark = pytest.mark.whole_exit


def same_output(shell, *sources):
    watched = shell.script(*sources)
    bare = shell.execute(sys.executable, "job.py")
    assert watched.stdout == bare.stdout != ""
    return watched, bare


def has_window(outcome):
    return "compute" in outcome.report["devices"][0]["ledger"]["causes_ms"]


@pytest.mark.cold
def test_seeded_weights_checkpoints_and_warnings_are_identical(shell):
    watched, bare = same_output(
        shell,
        WITH_OPTIMIZER,
        """
        import copy, hashlib, pickle, random, sys, numpy

        class Noisy(TensorDataset):
            def __getitem__(self, index):
                return self.tensors[0][index] + torch.rand(8) + random.random()

        random.seed(0), numpy.random.seed(0)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 7)
        for workers in (0, 1, 0):
            for batch in DataLoader(Noisy(torch.randn(112, 8)), 8, True, num_workers=workers):
                step(batch * numpy.random.rand())
                schedule.step()
            torch.save({"model": copy.deepcopy(model), "state": optimizer.state_dict()}, "all.pt")
        getattr(torch.jit, "script", id)(model)  # torch 2.16 has none.
        pickle.dumps((optimizer, torch.save, DataLoader([1])))
        weights = b"".join(w.detach().numpy().tobytes() for w in model.parameters())
        print(hashlib.sha256(weights).hexdigest())
        print(b"whyidle" in open("all.pt", "rb").read(), random.random(), sys.gettrace())
        """,
    )
    assert has_window(watched)
    assert watched.stderr.count("Warning") == bare.stderr.count("Warning")
    assert "STAGE" not in watched.stderr and "USDT" not in watched.stderr


@pytest.mark.slow
def test_compile_makes_no_extra_graph(shell):
    watched, _ = same_output(
        shell,
        WITH_OPTIMIZER,
        """
        from torch._dynamo.utils import counters
        graphs = []

        def count(graph, _inputs):
            graphs.append(graph)
            return graph

        eager = model
        model = torch.compile(eager, backend=count, fullgraph=True)
        for _ in range(90):
            step()
        print(len(graphs))
        model = eager
        whole = torch.compile(step, backend=count)
        for _ in range(10):
            whole()
        print(len(graphs), counters["stats"]["unique_graphs"], model[0].weight.sum().item())
        """,
    )
    assert watched.report["throughput"]["steps"] == 100
    assert has_window(watched)


@pytest.mark.long
def test_compiled_step_under_the_window_makes_no_extra_graph(shell):
    watched, _ = same_output(
        shell,
        TINY,
        """
        graphs = []
        optimizer = torch.optim.Adam(model.parameters())

        def helper(batch):
            return model(batch).square().mean()

        @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph)
        def step(batch):
            helper(batch).backward()
            optimizer.step()
            optimizer.zero_grad()

        for batch in DataLoader(torch.randn(400, 8), 4):
            step(batch)
        print(len(graphs), model[0].weight.sum().item())
        """,
    )
    assert watched.report["throughput"]["steps"] == 100
    assert has_window(watched)


def optimizer_steps_in(path):
    events = json.loads(path.read_text())["traceEvents"]
    return sum(event.get("name", "").startswith("Optimizer.step") for event in events)


def test_the_jobs_profiler_starts_inside_our_window(shell):
    outcome = shell.script(
        WITH_OPTIMIZER,
        """
        for _ in range(14):
            step()
        assert torch.autograd._profiler_enabled()
        with torch.profiler.profile() as theirs:
            for _ in range(3):
                step()
        theirs.export_chrome_trace("theirs.json")
        for _ in range(15):
            step()
        """,
    )
    assert optimizer_steps_in(shell.folder / "theirs.json") == 3
    assert has_window(outcome)


def test_the_jobs_profiler_is_warming_up_when_our_window_is_due(shell):
    outcome = shell.script(
        WITH_OPTIMIZER,
        """
        schedule = torch.profiler.schedule(wait=2, warmup=20, active=3, repeat=1)
        save = lambda theirs: theirs.export_chrome_trace("theirs.json")
        with torch.profiler.profile(schedule=schedule, on_trace_ready=save) as theirs:
            for _ in range(40):
                step()
                theirs.step()
        """,
    )
    assert optimizer_steps_in(shell.folder / "theirs.json") == 3
    assert any("profiler of its own" in note for note in outcome.report["notes"])
    explained = shell.whyidle("explain", "theirs.json", "-o", "report.json")
    assert explained.report["verdict"] in ("launch-bound", "python-overhead")
    assert explained.report["throughput"]["steps"] == 3


def test_the_interpreter_exits_with_the_window_open(shell):
    loop = "for _ in range(14): step()\nassert torch.autograd._profiler_enabled()"
    assert has_window(shell.script(WITH_OPTIMIZER, loop))


def test_the_thread_that_opened_the_window_ends_and_another_trains_on(shell):
    outcome = shell.script(
        WITH_OPTIMIZER,
        """
        import threading

        def train():
            for _ in range(14):
                step()

        thread = threading.Thread(target=train)
        thread.start()
        thread.join()
        train()
        with torch.profiler.profile() as theirs:
            step()
        theirs.export_chrome_trace("theirs.json")
        """,
    )
    assert optimizer_steps_in(shell.folder / "theirs.json") == 1
    assert outcome.report["throughput"]["steps"] == 29


def test_another_thread_trains_and_profiles_while_the_opener_waits(shell):
    outcome = shell.script(
        WITH_OPTIMIZER,
        """
        import threading

        def train():
            for _ in range(12):
                step()
            with torch.profiler.profile() as theirs:
                step()
            theirs.export_chrome_trace("theirs.json")

        for _ in range(13):
            step()
        assert torch.autograd._profiler_enabled()
        thread = threading.Thread(target=train)
        thread.start()
        thread.join()
        """,
    )
    assert optimizer_steps_in(shell.folder / "theirs.json") == 1
    assert outcome.report["throughput"]["steps"] == 26


def test_a_range_opens_in_our_window_and_closes_in_the_jobs(shell):
    shell.script(
        WITH_OPTIMIZER,
        """
        import gc
        for _ in range(12):
            step()
        assert torch.autograd._profiler_enabled()
        epoch = torch.profiler.record_function("epoch")
        epoch.__enter__()
        for _ in range(15):
            step()
        gc.collect()
        with torch.profiler.profile() as theirs:
            step()
            epoch.__exit__(None, None, None)
            step()
        theirs.export_chrome_trace("theirs.json")
        """,
    )
    assert optimizer_steps_in(shell.folder / "theirs.json") == 2


def test_workers_inherit_no_profiler_and_no_tracer(shell):
    outcome = shell.script(
        WITH_OPTIMIZER,
        """
        import sys
        for _ in range(11):
            step()
        assert torch.autograd._profiler_enabled() and sys.gettrace()
        report = lambda _: (torch.autograd._profiler_enabled(), sys.gettrace())
        print(*DataLoader([0], num_workers=1, collate_fn=report))
        """,
    )
    assert outcome.stdout.strip() == "(False, None)"


def test_an_error_in_a_hook_becomes_a_note(shell):
    job = shell.write(
        WITH_OPTIMIZER,
        """
        class Awkward(dict):
            def items(self):
                raise RuntimeError("no peeking")

        for batch in DataLoader(range(30), collate_fn=lambda _: Awkward(x=x)):
            step(batch["x"])
        """,
    )
    outcome = shell.python(job)
    assert outcome.code == 0 and outcome.report["throughput"]["steps"] == 30
    assert sum("no peeking" in note for note in outcome.report["notes"]) == 1
