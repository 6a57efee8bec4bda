"""How well tune cures planted faults, and how often it is wrong. It takes about an hour.

cures   Tunes each fault, then runs the plain job, the result and each cure by hand, in turns.
null    Tunes a fix that takes effect and gains nothing, half of the time beside a bursty load.
gain    Tunes a fix that takes 5% off the arithmetic.
files   Tunes a script that overwrites and deletes its outputs, with and without namespaces.
systems Tunes flair, OpenNMT-py and textgenrnn, given a folder that holds their environments.
"""

import argparse
import contextlib
import itertools
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil

from whyidle.tune.proof import Pair, gain_of

WHYIDLE = [sys.executable, "-m", "whyidle"]
FAULTY = [sys.executable, str(Path(__file__).with_name("faults.py"))]
REFUSE = [sys.executable, str(Path(__file__).parents[1] / "tests" / "refuse.py"), "unshare"]
# For each fault, the cures by hand to choose the best from.
CURES = {
    "busy-input": ["1", "2"],
    "waiting-input": ["8", "16"],
    "restart": ["yes"],
    "threads": ["1", "2"],
    "debug": ["yes"],
    "gc": ["yes"],
    "padding": ["yes"],
    "small-batch": ["512", "2048"],
    "slow-start": ["8", "16"],
}
# A stopped process's sleeps run on, so each turn begins with time that is not counted.
TURNS, SETTLE_S, TURN_S = 7, 0.4, 0.9

# Each collection of its own does this many more products.
PLAIN = """
import gc, sys, torch
torch.set_num_threads(1)
weight, x = torch.randn(256, 256, requires_grad=True), torch.randn(64, 256)
def multiply(count):
    for _ in range(count):
        x @ weight.detach()
gc.disable()
gc.callbacks.append(lambda phase, _: multiply(int(sys.argv[1]) * (phase == "start")))
while True:
    multiply(100)
    torch.nn.functional.linear(x[:4], weight).square().mean().backward()
    weight.detach().sub_(1e-3 * weight.grad)
    weight.grad = None
    gc.collect(0)
"""
BURSTS = """
import random, time
while True:
    until = time.monotonic() + random.uniform(0.2, 6)
    while time.monotonic() < until:
        pass
    time.sleep(random.uniform(0.2, 6))
"""
DESTRUCTIVE = """
import gc, os, shutil, torch
shutil.rmtree("out")
os.mkdir("out")
model = torch.nn.Linear(512, 512)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(10**6):
    model(torch.randn(256, 512)).square().mean().backward()
    optimizer.step()
    gc.collect()
    if step < 3:
        torch.save(model.state_dict(), "best.pt")
"""


def report_of(command: list[str], job: list[str], folder: Path | str) -> dict:
    with tempfile.TemporaryDirectory() as scratch:
        report = Path(scratch, "report.json")
        full = [*command, "-o", str(report), "--", *job]
        subprocess.run(full, cwd=folder, capture_output=True, check=True)
        return json.loads(report.read_text())


def tune(flags: list[str], job: list[str], folder: Path | str, prefix: tuple = ()) -> dict:
    return report_of([*prefix, *WHYIDLE, "tune", "--save", "tuned", *flags], job, folder)


def described(tuning: dict) -> str:
    best = tuning["best"]
    took = f"{tuning['elapsed_s']:.0f} s in all, {tuning['starts']} starts of {tuning['start_s']} s"
    if best is None:
        return f"none; {took}"
    proven = f"{best['speedup']:.2f}× {best['interval']} {' '.join(best['fixes'])}"
    return f"{proven}, at {best['proven_at_s']:.0f} s; {took}"


def own_counts(commands: list[list[str]], folder: str) -> list[np.ndarray]:
    """Each job's samples and seconds in each turn. All are started, and then one runs at a time."""
    files = [Path(folder, f"samples{number}") for number in range(len(commands))]
    jobs, turns = [], [[] for _ in commands]

    def send(number: int, signal_number: int) -> None:
        for process in (jobs[number], *jobs[number].children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                process.send_signal(signal_number)

    def count(number: int) -> np.ndarray:
        return np.frombuffer(files[number].read_bytes())

    try:
        for command, file in zip(commands, files, strict=True):
            file.touch()
            variables = os.environ | {"SAMPLES_FILE": str(file)}
            jobs.append(psutil.Popen(command, cwd=folder, env=variables, stderr=subprocess.DEVNULL))
        starting = set(range(len(jobs)))
        while starting:
            time.sleep(0.1)
            for number in [each for each in starting if len(count(each))]:
                send(number, signal.SIGSTOP)
                starting.remove(number)
        for _, number in itertools.product(range(1 + TURNS), range(len(jobs))):
            send(number, signal.SIGCONT)
            resumed_s = time.monotonic()
            time.sleep(SETTLE_S)
            while (before := count(number))[1] < resumed_s:
                time.sleep(0.05)
            time.sleep(TURN_S)
            turns[number].append(count(number) - before)
            send(number, signal.SIGSTOP)
    finally:
        for number in range(len(jobs)):
            send(number, signal.SIGKILL)
    return [np.array(each[1:]) for each in turns]


def cures(options: argparse.Namespace) -> None:
    for fault in options.faults:
        with tempfile.TemporaryDirectory() as folder:
            job = [*FAULTY, fault]
            # Another batch size would be compared with a cure that has none.
            allowed = "optimisation" if fault in ("padding", "small-batch") else "numerics"
            budget = "3m" if fault == "slow-start" else options.budget
            tuning = tune(["--budget", budget, "--allow", allowed], job, folder)
            applied = [*WHYIDLE, "run", "--light", "--apply", "tuned", "--", *job]
            commands = [job, applied, *([*job, cure] for cure in CURES[fault])]
            plain, tuned, *by_hand = own_counts(commands, folder)
        own, *shares = (
            gain_of([Pair(*before, *after) for before, after in zip(other, tuned, strict=True)])
            for other in (plain, *by_hand)
        )
        print(
            f"{fault:<14} {min(each.speedup for each in shares):4.0%} of the best by hand, "
            f"{own.speedup:.2f}× {own.interval} by its own clock: {described(tuning)}",
            flush=True,
        )


def wins(fix: str, argument: str, count: int) -> list[dict]:
    def one(_number: int) -> dict:
        with tempfile.TemporaryDirectory() as folder:
            flags = ["--try", fix, "--budget", "1m"]
            return tune(flags, [sys.executable, "-c", PLAIN, argument], folder)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        trials = [each["trials"][0] for each in pool.map(one, range(count))]
    assert not [each for each in trials if each["outcome"] in ("rejected", "failed")], trials
    print("   ", *(f"{each['speedup']:.2f}× in {each['rounds']} pairs;" for each in trials))
    return [each for each in trials if each["outcome"] == "faster"]


def null(options: argparse.Namespace) -> None:
    half = (options.count or 100) // 2
    quiet = wins("gc=freeze", "0", half)
    with subprocess.Popen([sys.executable, "-c", BURSTS]) as load:
        try:
            loaded = wins("gc=freeze", "0", half)
        finally:
            load.kill()
    print(
        f"a useless fix won {len(quiet)} of {half} tunings, and {len(loaded)} of {half} under load"
    )


def gain(options: argparse.Namespace) -> None:
    found = wins("gc=rare", "6", options.count or 10)  # The fix lets 1% through.
    intervals = sorted(each["interval"] for each in found)
    print(f"a 5% gain was proven in {len(found)} of {options.count or 10} tunings: {intervals}")


def files(_options: argparse.Namespace) -> None:
    for name, prefix in (("as it is", ()), ("namespaces refused", REFUSE)):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "out").mkdir()
            precious = [Path(folder, "best.pt"), Path(folder, "out", "log")]
            for file in precious:
                file.write_text("precious")
            tuning = tune(["--allow", "exact"], [sys.executable, "-c", DESTRUCTIVE], folder, prefix)
            intact = all(file.read_text() == "precious" for file in precious)
        print(f"{name}: files intact: {intact}; {described(tuning)}", flush=True)


def systems(options: argparse.Namespace) -> None:
    for name, flags, arguments in (
        ("opennmt", ["--vary", "batch=4,16,64"], "{batch} 40"),
        ("flair", [], ""),
        ("textgenrnn", ["--vary", "batch=32,128,512"], "{batch} 700"),
        (
            "textgenrnn",
            ["--try", "mixed_precision=bf16", "--try", "mixed_precision=fp16"],
            "128 700",
        ),
    ):
        if name not in options.systems:
            continue
        job = ["sh", "-c", f". venv/bin/activate && sh run.sh {arguments}"]
        tuning = tune(flags, job, options.folder / name)
        print(f"{name}: {described(tuning)}")
        for trial in tuning["trials"]:
            print(
                "   ",
                *(trial[key] for key in ("fixes", "outcome", "speedup", "interval", "reason")),
                flush=True,
            )


def main() -> None:
    parts = {each.__name__: each for each in (cures, null, gain, files, systems)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*", default=["cures", "null", "gain", "compare", "files"])
    parser.add_argument("--faults", nargs="*", default=list(CURES))
    parser.add_argument("--count", type=int, help="of tunings or runs")
    parser.add_argument("--budget", default="75s", help="for cures, but for slow-start")
    parser.add_argument("--systems", nargs="*", default=["opennmt", "flair", "textgenrnn"])
    parser.add_argument("--folder", type=Path, help="for systems")
    options = parser.parse_args()
    for name in options.parts:
        parts[name](options)


if __name__ == "__main__":
    main()
