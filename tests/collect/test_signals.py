"""Each signal reaches the job once, whoever sends it and to whichever processes."""

import contextlib
import os
import pty
import signal
import subprocess
import sys
import time

import psutil
import pytest
from conftest import WHYIDLE
from planted import TINY

pytestmark = pytest.mark.whole_exit

NAMES = ["SIGHUP", "SIGINT", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGTERM", "SIGRTMIN"]
# A pipe counts deliveries, where a handler would run once for two that come together. SIGPWR goes
# to whyidle alone and last, so a duplicate that whyidle passes on arrives before it.
COUNTING = f"""
    import os, signal, sys
    arrivals, wakeup = os.pipe2(0)
    os.set_blocking(wakeup, False)
    signal.set_wakeup_fd(wakeup)
    for name in [*{NAMES}, "SIGPWR"]:
        signal.signal(getattr(signal, name), lambda *_: None)
    "own-group" in sys.argv and os.setpgid(0, 0)
    print("ready", flush=True)
    while (number := os.read(arrivals, 1)[0]) != signal.SIGPWR:
        print(signal.Signals(number).name, flush=True)
"""


@contextlib.contextmanager
def watched(shell, *arguments, before=(), **options):
    command = [*before, *WHYIDLE, "run", "--", sys.executable, *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        command, env=shell.env, start_new_session=True, **pipes, **options
    ) as run:
        assert run.stdout.readline() == "ready\n"
        processes = psutil.Process(run.pid).children(recursive=True)
        try:
            yield run
        finally:
            for process in processes:
                with contextlib.suppress(psutil.Error):
                    process.kill()


def arrivals(run, count):
    names = [run.stdout.readline().strip() for _ in range(count)]
    run.send_signal(signal.SIGPWR)
    names += run.stdout.read().split()
    assert run.wait(60) == 0
    return sorted(names)


def to_each_process(pid, number):
    """As Slurm and systemd do, and slowly, so that whyidle wakes with a signal half sent."""
    others = psutil.Process(pid).children(recursive=True)
    os.kill(pid, number)
    time.sleep(0.01)
    for process in others:
        process.send_signal(number)


@pytest.mark.timeout(60)
@pytest.mark.parametrize(
    ("send", "arguments"),
    [
        (os.kill, []),
        (os.killpg, []),
        (to_each_process, []),
        (os.killpg, ["own-group"]),
        (to_each_process, ["own-group"]),
    ],
    ids=[
        "to whyidle",
        "to the group",
        "to each process",
        "to a group that the job has left",
        "to each process, after it has left",
    ],
)
def test_each_signal_arrives_once(shell, send, arguments):
    with watched(shell, shell.write(COUNTING), *arguments) as run:
        for name in NAMES:
            send(run.pid, getattr(signal, name))
        assert arrivals(run, len(NAMES)) == sorted(NAMES)


@pytest.mark.timeout(60)
def test_the_terminals_keys_arrive_once_each(shell):
    keyboard, terminal = pty.openpty()
    own_terminal = {"stdin": terminal, "preexec_fn": lambda: open(os.ttyname(0)).close()}
    with watched(shell, shell.write(COUNTING), **own_terminal) as run:
        for key, name in [(b"\x03", "SIGINT"), (b"\x03", "SIGINT"), (b"\x1c", "SIGQUIT")]:
            os.write(keyboard, key)
            assert run.stdout.readline().strip() == name
        assert arrivals(run, 0) == []


@pytest.mark.timeout(60)
def test_an_ignored_signal_stays_ignored_until_the_job_wants_it(shell):
    job = shell.write("import signal\nassert signal.getsignal(1) == signal.SIG_IGN", COUNTING)
    with watched(shell, job, before=["nohup"]) as run:
        run.send_signal(signal.SIGHUP)
        assert arrivals(run, 1) == ["SIGHUP"]


def test_a_job_that_a_signal_ends_gets_its_report(shell):
    loop = """
        import itertools
        for n in itertools.count():
            model(x).sum().backward()
            model[2].bias.data -= 1
            n == 80 and print("ready", flush=True)
    """
    with watched(shell, shell.write(TINY, loop)) as run:
        run.terminate()
        assert "ms a step" in run.stderr.read() and run.wait() == 143
