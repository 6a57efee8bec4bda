"""Each trainer in examples/, as reported against tuned. With a GPU, it uses that.

The gain is in the time to the same loss, which counts all of training, with the recording of CUDA
graphs. That loss is the best that the slower learner reached. Rates are of each run's second half.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pynvml

EXAMPLES = Path(__file__).parents[1] / "examples"
SAME_OBJECTIVE = ["classifier", "bucketed_translator", "lstm_translator", "transformer"]
# Their cures are for faults that only a GPU has, so a CPU's figure would say nothing of them.
NEED_A_GPU = ["bucketed_translator", "transformer"]
NAMES = [*SAME_OBJECTIVE, "char_lstm"]


def gpus() -> list:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return []
    return [pynvml.nvmlDeviceGetHandleByIndex(n) for n in range(pynvml.nvmlDeviceGetCount())]


def train(name: str, tuned: bool, seconds: float) -> tuple[list[dict], float | None]:
    """The validations, and how busy the first GPU was."""
    found, launcher = gpus(), []
    ranks = len(found) or os.cpu_count()
    if name == "transformer" and tuned and ranks > 1:
        launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
    with tempfile.NamedTemporaryFile() as log:
        flags = ["--seconds", str(seconds), "--curve", log.name, *["--tuned"] * tuned]
        command = [sys.executable, *launcher, EXAMPLES / f"{name}.py", *flags]
        job, readings = subprocess.Popen(command, stdout=subprocess.DEVNULL), []
        while job.poll() is None:
            time.sleep(0.05)
            readings += [
                (time.time(), pynvml.nvmlDeviceGetUtilizationRates(g).gpu) for g in found[:1]
            ]
        if job.returncode:
            sys.exit(f"{name} failed")
        points = json.loads(Path(log.name).read_text())
    late = points[len(points) // 2 :]
    # A reading is of the moment before it, so those just after a validation are left out.
    busy = [n for at, n in readings if any(p["from_s"] + 0.25 < at < p["to_s"] for p in late)]
    return points, statistics.mean(busy) / 100 if busy else None


def tokens_per_s(points: list[dict]) -> float:
    late = points[len(points) // 2 :]
    return sum(each["tokens"] for each in late) / sum(
        each["to_s"] - each["from_s"] for each in late
    )


def seconds_to(loss: float, points: list[dict]) -> float:
    """Between two validations, the loss is taken to fall evenly."""
    after = next(number for number, each in enumerate(points) if each["loss"] <= loss)
    pair = points[max(after - 1, 0) : after + 1][::-1]
    return float(np.interp(loss, *([each[key] for each in pair] for key in ("loss", "trained_s"))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--seconds", type=float, default=20)
    parser.add_argument("--rounds", type=int, default=2)
    options, gains = parser.parse_args(), []
    print("| Example | To the same loss | Tuned | Gain | Tokens/s | Tuned | GPU busy | Tuned |")
    for name in options.names:
        if name in NEED_A_GPU and not gpus():
            print(f"| {name} | Not measured: its cure can pay only on a GPU |")
            continue
        rows = []
        for _ in range(options.rounds):
            runs, busy = zip(
                *(train(name, tuned, options.seconds) for tuned in (False, True)), strict=True
            )
            loss = max(min(each["loss"] for each in points) for points in runs)
            rates = list(map(tokens_per_s, runs))
            times_s = [seconds_to(loss, points) for points in runs]
            shares = [np.nan if each is None else each for each in busy]
            rows.append([*times_s, times_s[0] / times_s[1], *rates, *shares])
        row = np.median(rows, 0)
        forms = ("{:.1f} s", "{:.1f} s", "{:.1f}×", "{:,.0f}", "{:,.0f}", "{:.0%}", "{:.0%}")
        cells = ["" if np.isnan(n) else form.format(n) for form, n in zip(forms, row, strict=True)]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
        gains += [row[2]] * (name in SAME_OBJECTIVE)
    if gains:
        print(f"Geometric mean, where the objective stays: {statistics.geometric_mean(gains):.1f}×")


if __name__ == "__main__":
    main()
