"""What watching costs a job whose step takes about 5 ms. Run it on a quiet machine.

What is compared takes turns, so that the machine's drift reaches both alike.
Each figure is the median over fresh sets of processes.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

JOB = [sys.executable, str(Path(__file__).with_name("job.py"))]
RUN = [sys.executable, "-m", "whyidle", "run"]
HOOK_JOB = [sys.executable, str(Path(__file__).with_name("hook_job.py"))]
TORCH_FORMS = ["loader", "tokens", "no-loader", "by-hand", "optimizers", "accumulation"]
FORMS = ["control", *TORCH_FORMS, "evaluation", "keras", "tf.function", "jax"]


def take_turns(commands: list[list[str]], blocks: int, steps: int) -> list[list[dict]]:
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    jobs = [subprocess.Popen(command, text=True, **pipes) for command in commands]
    answers: list[list[dict]] = [[] for _ in jobs]

    def ask(job: subprocess.Popen, count: int) -> dict:
        print(count, file=job.stdin, flush=True)
        return json.loads(job.stdout.readline())

    for job in jobs:
        ask(job, 0)
    for _ in range(blocks):
        for job, own in zip(jobs, answers, strict=True):
            own.append(ask(job, steps))
    for job in jobs:
        job.communicate()
    return answers


def costs_us(form: str) -> list[float]:
    """Of the hooks, and of the probe's threads. The control is unwatched, to show the noise."""
    command = [*HOOK_JOB, "loader"] if form == "control" else [*RUN, "--light", *HOOK_JOB, form]
    return [*map(float, subprocess.run(command, capture_output=True, check=True).stdout.split())]


def window_cost_s(width: int) -> tuple[float, float]:
    """All that the first 200 steps take longer than a bare job's, and the bare step in ms."""
    job = [*JOB, "--width", str(width)]
    bare, watched = take_turns([job, [*RUN, "--", *job]], 10, 20)
    bare_s, watched_s = (np.array([block["steps_s"] for block in each]) for each in (bare, watched))
    return watched_s.sum() - bare_s.sum(), 1000 * np.median(bare_s)


def reported_over_own_step(width: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        command = [*RUN, "-o", str(report), "--", *JOB, "--width", str(width)]
        printed = subprocess.run(command, input=b"600\n", capture_output=True, check=True).stdout
        own_ms = 1000 * statistics.mean(json.loads(printed)["steps_s"])
        return json.loads(report.read_text())["throughput"]["step_ms"] / own_ms


def show(name: str, values: list[float], unit: str) -> None:
    spread = f"{min(values):.2f} to {max(values):.2f}"
    print(f"{name:<44} {statistics.median(values):7.2f} {unit:<3} ({spread})", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--width", type=int, default=900, help="choose it for a step of 5 ms")
    parser.add_argument("--forms", nargs="*", default=FORMS)
    options = parser.parse_args()
    rounds, width = range(options.rounds), options.width
    for form in options.forms:
        hooks_us, threads_us = zip(*(costs_us(form) for _ in rounds), strict=True)
        show(f"hooks, per 5 ms step: {form}", list(hooks_us), "µs")
        show("  the probe's own threads", list(threads_us), "µs")
    if options.forms != FORMS:
        return
    costs_s, steps_ms = zip(*(window_cost_s(width) for _ in rounds), strict=True)
    show("bare step of the next two", list(steps_ms), "ms")
    show("window and all other one-off work", list(costs_s), "s")
    ratios = [reported_over_own_step(width) for _ in rounds]
    show("reported step, over the job's own clock", ratios, "×")


if __name__ == "__main__":
    main()
