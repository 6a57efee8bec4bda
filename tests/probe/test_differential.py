"""A job runs plain and watched. All that it can see or leave behind must be the same."""

import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
from awkward_jobs import AWKWARD_JOBS
from conftest import WHYIDLE, pythons

pytestmark = pytest.mark.whole_exit

# Its own folder and stream, apart from whyidle's.
APART = """
    import os
    os.chdir("work")
    os.dup2(os.open("stderr", os.O_WRONLY | os.O_CREAT), 2)
"""
PRELUDE = """
    import atexit, contextlib, gc, os, signal, sys, threading, time, traceback, warnings
    import torch
    from torch import nn
    from torch.utils.data import DataLoader, TensorDataset
    from observer import model, train, update_by_hand, x
"""
WATCHER = [*WHYIDLE, "run", "-o", "report.json", "--"]


def observe(shell, watcher, *command):
    """The job's exit code, streams, files and temporary files; and whyidle's outcome."""
    work, temporary = shell.folder / "work", Path(shell.env["TMPDIR"])
    work.mkdir()
    outcome = shell.execute(*watcher, *command)
    files = set(work.rglob("*")) - {work / "stderr"}
    seen = {
        "exit code": outcome.code,
        "stdout": outcome.stdout,
        "stderr": re.sub("0x[0-9a-f]{8,}", "ADDRESS", (work / "stderr").read_text()),
        "files": {str(path): path.is_file() and path.read_bytes() for path in files},
        "temporary files": sorted(os.listdir(temporary)),
    }
    for folder in (work, *temporary.iterdir()):
        shutil.rmtree(folder)
    return seen, outcome


@pytest.fixture
def compare(shell):
    def watched_as_plain(*command):
        plain, _ = observe(shell, [], *command)
        watched, outcome = observe(shell, WATCHER, *command)
        for name in plain:
            assert watched[name] == plain[name], name
        return plain, outcome.report

    with tempfile.TemporaryDirectory() as shell.env["TMPDIR"]:  # Short enough for a socket.
        yield watched_as_plain


@pytest.mark.parametrize("name", AWKWARD_JOBS)
@pytest.mark.long
def test_a_job_cannot_tell_that_it_is_watched(shell, compare, name):
    plain, report = compare(sys.executable, shell.write(APART, PRELUDE, AWKWARD_JOBS[name]))
    assert plain["stdout"] and report["throughput"]["steps"] >= 12
    assert not [note for note in report["notes"] if "switched off" in note]


@pytest.mark.parametrize("python", pythons(), ids=lambda path: path.parents[1].name)
@pytest.mark.cold
@pytest.mark.long
def test_a_framework_that_fails_to_import_has_its_own_traceback(shell, compare, python):
    shell.write("raise OSError('libcudart.so: cannot open')", name="torch.py")
    plain, _ = compare(python, shell.write(APART, "import torch"))
    assert "libcudart" in plain["stderr"]


@pytest.mark.cold
@pytest.mark.slow
def test_jax_functions_pickle_and_fail_as_they_do_unwatched(shell, compare):
    job = """
        import cloudpickle, jax, traceback
        def loss(weight):
            return (weight**2).sum()
        gradient, weight = jax.grad(loss), jax.numpy.ones(4)
        step = jax.jit(lambda weight: weight - 0.1 * gradient(weight))
        for _ in range(20):
            weight = step(weight)
        print(b"whyidle" in cloudpickle.dumps((step, gradient)), weight)
        step("text")
    """
    plain, report = compare(sys.executable, shell.write(APART, job))
    assert "TypeError" in plain["stderr"] and report["throughput"]["steps"] == 20
