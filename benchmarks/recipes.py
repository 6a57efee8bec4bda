"""Follows tune's advice to the letter on the jobs in recipe_jobs/, and trains each to its end.

For each job it prints the final validation losses of three seeds, plain and as advised, and the
gain by the job's own clock. With --by-hand it also searches batch sizes and rates, by whole runs.
"""

import argparse
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

JOBS = Path(__file__).with_name("recipe_jobs")
SEEDS = (1, 2, 3)  # tune sees none of them.
# For each job, the text before each of its numbers: batch size, rates, and counts of updates.
NUMBERS = {
    "adam_epochs": ('size", type=int, default=', ["float, default="], []),
    "sgd_updates": (r"\(x, y\), ", ["lr="], ["UPDATES = ", "WARM_UP = ", "done % "]),
    "batch_norm": (r"main\(batch_size=", [", rate="], []),
    "trainer_updates": ("batch_size=", ["learning_rate="], ["_steps="]),
    "lightning_steps": ("batch_size=", [r"\(rate="], []),
    "keras_fit": ("BATCH = ", [r"CosineDecay\("], ["decay_steps="]),
    "large_adam": ("batch_size=", ["lr="], []),
    "large_sgd": ("batch_size=", ["lr="], ["total_iters=", r"for _ in range\((?=\d\d)"]),
    "long_adam": ('"batch": ', ['"peak": '], ['"updates": ']),
    "inverse_root": ("batch_size: int = ", ["rate: float = "], ["_up: int = ", "steps: int = "]),
    "sgd_milestones": ("EPOCHS = ", [r"EPOCHS = \d+, "], []),
    "trainer_accumulating": ("batch_size=", ["learning_rate="], ["accumulation_steps="]),
    "lightning_updates": ("batch_size=", ["lr="], ["MAX_STEPS = "]),
    "keras_sgd": (r"\.batch\(", ["learning_rate="], []),
}


class Result(NamedTuple):
    seconds: float
    loss: float


def train(script: Path, seed: int) -> Result:
    command, variables = [sys.executable, script.name], os.environ | {"SEED": str(seed)}
    ran = subprocess.run(command, cwd=script.parent, env=variables, capture_output=True, text=True)
    found = re.search(r"^result (\S+) (\S+)$", ran.stdout, re.MULTILINE)
    return Result(float(found[1]), float(found[2])) if found else Result(1e9, float("nan"))


def scaled(source: str, before: str, factor: float) -> str:
    def new(number: re.Match) -> str:
        value = float(number[2]) * factor
        return number[1] + (f"{value:.4g}" if "." in number[2] else str(max(round(value), 1)))

    edited, count = re.subn(rf"({before})([\d.]+)", new, source)
    assert count, before
    return edited


def best_by_hand(script: Path, source: str, plain_s: float, worst_loss: float) -> str:
    """Double the batch for as long as some rate keeps the loss of every seed."""
    (size, rates, counts), best = NUMBERS[script.stem], "none"
    edited, exponents = script.with_name("by_hand.py"), [1, 0.5, 0]
    for ratio in (2**power for power in range(2, 9)):
        for exponent in list(exponents):
            text = scaled(source, size, ratio)
            for before in rates:
                text = scaled(text, before, ratio**exponent)
            for before in counts:
                text = scaled(text, before, 1 / ratio)
            edited.write_text(text)
            runs = []
            while len(runs) < len(SEEDS) and all(each.loss <= worst_loss for each in runs):
                runs.append(train(edited, SEEDS[len(runs)]))
            if all(each.loss <= worst_loss for each in runs):
                gain = plain_s / statistics.median(each.seconds for each in runs)
                best = (
                    f"{gain:.1f}× with {ratio} times the batch and {ratio**exponent:.3g} the rate"
                )
                exponents.sort(key=lambda each: each != exponent)
                break
        else:
            break
    return best


def measure(name: str, folder: Path, options: argparse.Namespace) -> None:
    for file in ("data.py", f"{name}.py"):
        shutil.copy(JOBS / file, folder)
    script, plain_script = folder / f"{name}.py", folder / "plain.py"
    plain_script.write_text(source := script.read_text())
    tune = [
        "tune",
        "--budget",
        options.budget,
        "-o",
        "tuning.json",
        "-o",
        "fix.diff",
        "--save",
        ".",
    ]
    command = [sys.executable, "-m", "whyidle", *tune, "--", sys.executable, script.name]
    told = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
    tuning = json.loads((folder / "tuning.json").read_text())
    print(f"{name}: {told.stderr + told.stdout if options.verbose else tuning['summary']}")
    if tuning["best"]:
        assert tuning["next"] == "git apply fix.diff", tuning["next"]
        subprocess.run(tuning["next"].split(), cwd=folder, check=True)
    scripts = [plain_script, script][: 1 + bool(tuning["best"])]
    plain, *advised = zip(*([train(each, seed) for each in scripts] for seed in SEEDS), strict=True)
    plain_s, worst_loss = (
        statistics.median(n.seconds for n in plain),
        1.01 * max(n.loss for n in plain),
    )
    print(f"  plain: {plain_s:.1f} s, losses", *(f"{each.loss:.4f}" for each in plain))
    for runs in advised:
        gain = statistics.median(a.seconds / b.seconds for a, b in zip(plain, runs, strict=True))
        verdict = "kept" if all(each.loss <= worst_loss for each in runs) else "WORSE"
        print(f"  advised: {gain:.1f}× sooner, losses", *(f"{n.loss:.4f}" for n in runs), verdict)
    if options.by_hand:
        print(f"  by hand: {best_by_hand(script, source, plain_s, worst_loss)}")
    sys.stdout.flush()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(NUMBERS))
    parser.add_argument("--budget", default="4m")
    parser.add_argument("--by-hand", action="store_true")
    parser.add_argument("--verbose", action="store_true", help="show all that tune prints")
    options = parser.parse_args()
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # So that no gain comes from fewer threads.
    for name in options.names:
        with tempfile.TemporaryDirectory() as folder:
            measure(name, Path(folder), options)


if __name__ == "__main__":
    main()
