"""The job must outlive whatever happens to whyidle."""

import marshal
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import WHYIDLE
from planted import BY_HAND

import whyidle

pytestmark = pytest.mark.whole_exit

TRAIN = "for _ in range(3000):\n    step()\nprint('trained')"


def limited(blocks):
    return ["sh", "-c", f'ulimit -f {blocks}; exec "$@"', "sh", sys.executable, "-B", *WHYIDLE[1:]]


@pytest.fixture
def installed(shell):
    """A copy of the package with no bytecode yet. Python would cache it even if cut short."""
    folder, ignored = shell.folder / "installed", shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(whyidle.__file__).parent, folder / "whyidle", ignore=ignored)
    shell.env["PYTHONPATH"], shell.cold = str(folder), True
    yield
    cached = list(folder.rglob("*.pyc"))
    assert cached and all(marshal.loads(each.read_bytes()[16:]) for each in cached)


def test_a_job_with_a_size_limit_cannot_spoil_the_installed_probe(shell, installed):
    job = shell.write(BY_HAND, "for _ in range(3): step()")
    twice = f"ulimit -f 1; {sys.executable} -c pass; {sys.executable} {job}"
    outcome = shell.run("sh", "-c", twice)
    assert outcome.code == 0 and "Error" not in outcome.stderr, outcome.stderr


def test_a_size_limit_on_whyidle_itself_spoils_nothing(shell, installed):
    shell.execute("sh", "-c", 'ulimit -f 8; exec "$@"', "sh", *WHYIDLE, "run", "--", "true")
    assert "hooks never loaded" in shell.run("true").report["summary"]


def test_a_full_disk(shell):
    """No file can grow past 4 kB, so the journal, the window and each report fail part-way."""
    job = shell.write(BY_HAND, TRAIN)
    flags = ["--save", "saved", "-o", "report.html"]
    outcome = shell.execute(*limited(8), "run", *flags, "--", sys.executable, job)
    assert (outcome.code, outcome.stdout) == (0, "trained\n"), outcome.stderr
    assert "Traceback" not in outcome.stderr and "Cannot write report.html" in outcome.stderr
    assert list((shell.folder / "saved").iterdir()) == []


@pytest.mark.long
def test_no_folder_that_can_be_written(shell):
    """Python tries each temporary folder by writing a few bytes there."""
    job = shell.write(BY_HAND, TRAIN.replace("3000", "3"), "raise SystemExit(3)")
    job.write_text(
        job.read_text().replace(
            "import torch", "import tempfile; tempfile.tempdir = '.'\nimport torch", 1
        )
    )
    outcome = shell.execute(*limited(0), "run", "--", sys.executable, job)
    assert (outcome.code, outcome.stdout) == (3, "trained\n"), outcome.stderr
    assert "runs unwatched" in outcome.stderr


def test_a_killed_launcher_and_a_vanished_folder(shell):
    job = shell.write(
        BY_HAND,
        """
        import os, shutil
        for _ in range(8):
            step()
        print(flush=True)
        input()
        shutil.rmtree(os.environ["WHYIDLE_JOURNAL"])
        """,
        TRAIN,
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    command = [*WHYIDLE, "run", "--", sys.executable, job]
    with subprocess.Popen(command, cwd=shell.folder, env=shell.env, text=True, **pipes) as launcher:
        launcher.stdout.readline()
        os.kill(launcher.pid, signal.SIGKILL)
        stdout, stderr = launcher.communicate("\n", timeout=120)
    assert stdout == "trained\n" and "Traceback" not in stderr
