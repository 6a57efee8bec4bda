import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

import preloaded
import psutil
import pytest
from conftest import WHYIDLE
from planted import JOBS, assert_found

from whyidle.model.stacks import Frame, Stacks
from whyidle.readers import pyspy
from whyidle.readers.loops import batchable_loops

# Runs a planted job again and again, in one process, and says when it has been through once.
AGAIN = """
import sys, torch
sys.argv = sys.argv[1:]
torch.optim.SGD([torch.zeros(1)], lr=1)
open("started", "w").close()
while True:
    exec(compile(open(sys.argv[0]).read(), sys.argv[0], "exec"), {})
"""


@contextlib.contextmanager
def running(shell, script):
    job = [shell.write(AGAIN, name="again.py"), script]
    server = preloaded.server_for("torch", shell.env)
    with server.running(shell.folder, shell.env, None, job) as pid:
        while not (shell.folder / "started").exists():
            assert not server.has_ended(0.05)
        time.sleep(0.5)
        yield psutil.Process(pid)
        assert not server.has_ended(0)


def attach(shell, job, *prefix, seconds=3):
    scope = Path("/proc/sys/kernel/yama/ptrace_scope")
    if not prefix and os.geteuid() and scope.exists() and int(scope.read_text()):
        pytest.skip("this user may not read another process")
    flags = ["--seconds", seconds, "--save", "run", "-o", "report.json", "-o", "report.html"]
    outcome = shell.execute(*prefix, *WHYIDLE, "attach", job.pid, *flags)
    assert outcome.code == 0 and (shell.folder / "report.html").read_text(), outcome.stderr
    return outcome


@pytest.mark.parametrize(
    "name", ["slow_input", "slow_input__workers", "slow_input__no_loader", "per_sample_loop"]
)
@pytest.mark.long
def test_the_slow_line_of_a_running_job(shell, name):
    script = JOBS / "faults" / f"{name}.py"
    with running(shell, script) as job:
        outcome = attach(shell, job)
    assert_found(outcome, script)
    assert outcome.report["sampled"] and outcome.stdout.startswith("Sampled")
    assert outcome.report["throughput"]["step_ms"] is None
    assert shell.whyidle("explain", "run", "-o", "report.json").report == outcome.report


def test_one_torn_stack_does_not_make_an_inner_loop_the_training_loop():
    file, stacks = str(JOBS / "faults/per_sample_loop.py"), Stacks()
    inner, update = (Frame(file, line, "<module>", "user", "code") for line in (16, 19))
    backward = Frame("tensor.py", 1, "backward", "framework")
    looping, training, torn = map(stacks.add, ([inner], [update, backward], [inner, backward]))
    thread = pyspy._Thread(1, [looping, training] * 20 + [torn], {training, torn}, False)
    assert looping in pyspy._loops(thread, stacks)


@pytest.mark.parametrize("script", ["healthy/transformer.py", "faults/launch_bound.py"])
def test_layers_and_time_steps_are_not_called_samples(shell, script):
    with running(shell, JOBS / script) as job:
        outcome = attach(shell, job)
    assert outcome.report["verdict"] == "unknown", outcome.stdout
    assert "spends most time at" in outcome.stdout


@pytest.mark.parametrize(("busy", "verdict"), [(0, "slow-input"), (100, "unknown")])
@pytest.mark.slow
def test_a_wait_for_input_counts_only_while_the_gpu_is_idle(shell, driver, busy, verdict):
    with running(shell, JOBS / "faults/slow_input.py") as job:
        driver(f"{busy} 9000 0 0 {job.pid}")
        assert attach(shell, job, seconds=2).report["verdict"] == verdict


@pytest.mark.long
def test_without_permission_the_sensors_still_report(shell, driver):
    refuse = [sys.executable, Path(__file__).parents[1] / "refuse.py", "unshare"]
    # Only a process with the ptrace capability may read one that is not dumpable.
    script = shell.write("import ctypes\nctypes.CDLL(None).prctl(4, 0)\nwhile True: pass")
    with running(shell, script) as job:
        driver(f"60 9000 32 0 {job.pid}")
        outcome = attach(shell, job, *refuse, seconds=2)
    assert (outcome.code, outcome.rules) == (0, ["throttled"]), outcome.stdout
    assert outcome.report["devices"][0]["utilization"] == 0.6
    assert "SYS_PTRACE" in outcome.stdout and outcome.report["host"]["busy_cores"] > 0.2


@pytest.mark.parametrize("pid", ["4194999", "99999999999999999999", "0", "train.py"])
def test_a_wrong_pid_gets_one_line(shell, pid):
    outcome = shell.whyidle("attach", pid)
    assert outcome.code == 2 and outcome.stderr.count("\n") == 1 and pid in outcome.stderr


def test_a_job_that_ends_meanwhile_and_is_no_python(shell):
    with subprocess.Popen(["sleep", "4"]) as job:
        outcome = attach(shell, job, seconds=60)
    assert (outcome.code, outcome.report["verdict"]) == (0, "unknown")
    assert "ended while" in outcome.stdout and "no Python" in outcome.stdout


@pytest.mark.parametrize(
    ("source", "batchable"),
    [
        ("for i in range(len(x)):\n  out[i] = f(x[i])", True),
        ("for row, label in zip(x, y):\n  h = f(row)\n  total = total + g(h, label)", True),
        ("out = [model(row) for row in x]", True),
        ("for x_t in x:\n  h = cell(x_t, h)", False),
        ("for part in stack:\n  out = part(h)\n  h = out[0]", False),
        ("for t in range(x.size(1)):\n  out.append(f(x[:, t]))", False),
        ("out = [head(x) for head in self.heads]", False),
        ("for epoch in range(10):\n  train()", False),
    ],
)
def test_which_loops_could_be_batched(tmp_path, source, batchable):
    (tmp_path / "loop.py").write_text(source)
    assert bool(batchable_loops(str(tmp_path / "loop.py"))) == batchable
