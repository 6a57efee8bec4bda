"""A hang is reported while it lasts, with each stuck line. These jobs mostly wait."""

import contextlib
import os
import signal
import subprocess
import sys
import time

import pytest
from conftest import WHYIDLE
from planted import BY_HAND, REPLICAS

from whyidle import api

IN_A_WORKER = """
    import threading
    class Rows(torch.utils.data.Dataset):
        def __len__(self):
            return 99
        def __getitem__(self, index):
            if index == 30:
                threading.Event().wait()
            return index
    for _ in DataLoader(Rows(), num_workers=1):
        step()
"""
AMONG_RANKS = """
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for number in range(99):
        replica(torch.ones(4)).sum().backward()
        optimizer.step()
        if number == 30 and rank == 0:
            distributed.barrier()
"""
EVALUATES = """
    import time
    for _ in range(30):
        step()
    with torch.no_grad():
        while True:
            time.sleep(0.5)
            model.eval()(x)
"""
IN_EVALUATION = """
    import gc, threading, time
    while not gc.get_freeze_count():  # So that a fix is on when it happens.
        step()
        time.sleep(0.02)
    with torch.no_grad():
        model.eval()(x)
        threading.Event().wait()
"""


@contextlib.contextmanager
def started(shell, name, *sources, how=("run", "--light")):
    command = [*WHYIDLE, *how, "--", sys.executable, shell.write(*sources, name=name)]
    with (log := shell.folder / f"{name}.log").open("w") as stream:
        options = {"env": shell.env, "stdout": stream, "stderr": stream, "start_new_session": True}
        with subprocess.Popen(command, **options) as process:
            try:
                yield process, log
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)


def said_once_it_hangs(log):
    until_s = time.monotonic() + 120
    while "1. hang" not in log.read_text() and time.monotonic() < until_s:
        time.sleep(0.2)
    time.sleep(0.3)
    return log.read_text()


@pytest.mark.long
def test_each_stuck_line_is_named_and_a_long_evaluation_is_no_hang(shell):
    shell.env["GLOO_SOCKET_IFNAME"] = "lo"
    tuning = ("tune", "--try", "gc=freeze", "--save", shell.folder / "tuned")
    with (
        started(shell, "slow.py", BY_HAND, EVALUATES) as (_, evaluating),
        started(shell, "worker.py", BY_HAND, IN_A_WORKER) as (job, of_worker),
        started(shell, "ranks.py", REPLICAS, AMONG_RANKS) as (_, of_ranks),
        started(shell, "tuned.py", BY_HAND, IN_EVALUATION, how=tuning) as (tuner, of_tuning),
    ):
        said = said_once_it_hangs(of_worker)
        assert "threading.Event().wait()" in said and "waits for a loader worker" in said
        said = said_once_it_hangs(of_ranks).lower()
        assert "rank 0 waits for the other ranks in barrier() at ranks.py:" in said
        assert "rank 1 waits for the other ranks in backward()" in said
        assert "training began" in evaluating.read_text() and "hang" not in evaluating.read_text()
        job.terminate()
        assert job.wait() == 128 + signal.SIGTERM
        assert of_worker.read_text().count("The job hangs") == 2
        assert tuner.wait(120) == 0
        said, line = of_tuning.read_text(), (shell.folder / "tuned.py").read_text().count("\n")
        assert f"The job hangs: the main process is stuck at tuned.py:{line}." in said
        assert "blames no fix" in said and "failed" not in said and "--budget" not in said


@pytest.mark.slow
@pytest.mark.parametrize("hangs", [True, False])
def test_attach(shell, hangs):
    job = shell.write(
        BY_HAND, "print(flush=True)", IN_A_WORKER if hangs else EVALUATES.replace("0.5", "0.01")
    )
    options = {"stdout": subprocess.PIPE, "start_new_session": True}
    with subprocess.Popen([sys.executable, job], **options) as process:
        try:
            process.stdout.readline()
            time.sleep(3)
            report = api.diagnose(api.attach(process.pid, 5, lambda *_: None))
        finally:
            os.killpg(process.pid, signal.SIGKILL)
    assert (report.verdict == "hang") == hangs
    assert not hangs or "Event().wait()" in report.findings[0].where[0].code
