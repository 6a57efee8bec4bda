"""The job must outlive whatever happens to whyidle."""

import os
import signal
import subprocess
import sys

from conftest import WHYIDLE
from planted import WITH_OPTIMIZER

TRAIN = "for _ in range(3000):\n    step()\nprint('trained')"


def test_a_full_disk(shell):
    """No file can grow past 4 kB, so the journal, the window and each report fail part-way."""
    job = shell.write(WITH_OPTIMIZER, TRAIN)
    flags = ["--save", "saved", "-o", "report.html"]
    limited = ["sh", "-c", 'ulimit -f 8; exec "$@"', "sh"]
    outcome = shell.execute(*limited, *WHYIDLE, "run", *flags, "--", sys.executable, job)
    assert (outcome.code, outcome.stdout) == (0, "trained\n"), outcome.stderr
    assert "Traceback" not in outcome.stderr and "Cannot write report.html" in outcome.stderr
    assert list((shell.folder / "saved").iterdir()) == []


def test_no_folder_that_can_be_written(shell):
    """Python tries each temporary folder by writing a few bytes there."""
    job = shell.write(WITH_OPTIMIZER, TRAIN.replace("3000", "3"), "raise SystemExit(3)")
    job.write_text(
        job.read_text().replace(
            "import torch", "import tempfile; tempfile.tempdir = '.'\nimport torch", 1
        )
    )
    limited = ["sh", "-c", 'ulimit -f 0; exec "$@"', "sh"]
    outcome = shell.execute(*limited, *WHYIDLE, "run", "--", sys.executable, job)
    assert (outcome.code, outcome.stdout) == (3, "trained\n"), outcome.stderr
    assert "runs unwatched" in outcome.stderr


def test_a_killed_launcher_and_a_vanished_folder(shell):
    job = shell.write(
        WITH_OPTIMIZER,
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
