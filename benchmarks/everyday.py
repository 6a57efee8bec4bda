"""What following `tune` gains on ordinary jobs, against the best that was found by hand.

Each job trains to its end as it is, with the edits by hand, and with the advice, in turns.
The jobs also need peft, and a model from the Hugging Face Hub.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

JOBS = Path(__file__).with_name("everyday_jobs")


class Job(NamedTuple):
    script: Path
    data: str | None  # What data.py is to write.
    by_hand: tuple[str, ...]  # Texts, each with its replacement.
    flags: tuple[str, ...] = ()
    flags_by_hand: tuple[str, ...] = ()
    quality: str = r"validation loss (\S+)"


KEPT_PICTURES = """import functools
kept = functools.cache(datasets.folder.default_loader)
datasets.ImageFolder = functools.partial(datasets.ImageFolder, loader=kept)
WORKERS = 0"""
EVERYDAY = {
    "pictures": Job(JOBS / "lightning_pictures.py", "pictures", ("WORKERS = 0", KEPT_PICTURES)),
    "lora": Job(
        JOBS / "trainer_lora.py",
        "sentences",
        ('padding="max_length"', "truncation=True", "checkpointing=True", "checkpointing=False"),
    ),
    "audio": Job(
        JOBS / "audio_clips.py",
        "sounds",
        (
            "random.seed(0)",
            "random.seed(0); soundfile.read = __import__('functools').cache(soundfile.read)",
        ),
    ),
    "keras": Job(
        JOBS / "keras_table.py",
        None,
        (
            "batch_size=32",
            "batch_size=128",
            "1e-3",
            "2e-3",
            '"accuracy"]',
            '"accuracy"], steps_per_execution=32',
        ),
    ),
}


def run(folder: Path, *command: object) -> str:
    done = subprocess.run(list(map(str, command)), cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
    return done.stdout + done.stderr


def trained(folder: Path, job: Job, script: str, flags: list[str]) -> tuple[float, str]:
    """Return the time of a whole training by the job's own clock, and its last quality."""
    clock = [] if "trained in" in job.script.read_text() else [JOBS / "timed.py"]
    output = run(folder, sys.executable, *clock, script, *job.flags, *flags)
    quality = re.findall(job.quality, output)[-1:]
    return float(re.findall(r"trained in (\S+)", output)[-1]), "".join(quality)[:7]


def write_versions(folder: Path, job: Job) -> None:
    source = job.script.read_text()
    for name in ("plain.py", "tuned.py"):
        (folder / name).write_text(source)
    for old, new in zip(job.by_hand[::2], job.by_hand[1::2], strict=True):
        assert old in source, old
        source = source.replace(old, new)
    (folder / "by_hand.py").write_text(source)


def follow_tune(folder: Path, job: Job, budget: str) -> tuple[dict, list[str]]:
    """Tune and apply the patch. Return the report, and the flags that it says to pass."""
    options = ["--budget", budget, "-o", "report.json", "-o", "fix.diff"]
    command = ["--", sys.executable, "tuned.py", *job.flags]
    log = run(folder, sys.executable, "-m", "whyidle", "tune", *options, *command)
    (folder / "tune.log").write_text(log)
    report, flags = json.loads((folder / "report.json").read_text()), []
    if report["patch"]:
        run(folder, "patch", "-p1", "-i", "fix.diff")
    for edit in (each for each in report["edits"] if not each["in_patch"]):
        given = re.findall(r"(--[\w.-]+)(?: (?!on the|and|--)([^\s,]+))?", edit["advice"])
        flags += [word for pair in given for word in pair if word]
        if not given:
            print("    left to the user:", edit["advice"])
    return report, flags


def measure(name: str, job: Job, folder: Path, options: argparse.Namespace) -> None:
    write_versions(folder, job)
    arms = {"plain.py": [], "by_hand.py": list(job.flags_by_hand)}
    if not options.by_hand_only:
        report, arms["tuned.py"] = follow_tune(folder, job, options.budget)
        proofs_s = [each["proven_at_s"] for each in report["trials"] if each["proven_at_s"]]
        first_s = f"{min(proofs_s) - report['start_s']:.0f} s" if proofs_s else "none"
        print(f"{name}: {report['summary']} First proof: {first_s}.", flush=True)
    runs = {script: [] for script in arms}
    for _ in range(options.rounds):
        for script, flags in arms.items():
            runs[script].append(trained(folder, job, script, flags))
    for script, own in runs.items() if options.rounds else ():
        gain = statistics.median(a[0] / b[0] for a, b in zip(runs["plain.py"], own, strict=True))
        print(
            f"  {name} {script}: {gain:.2f}× in {own[-1][0]:.1f} s, quality {own[-1][1]}",
            flush=True,
        )


def options_of(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("jobs", nargs="*", metavar="JOB")
    parser.add_argument("--budget", default="3m")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--by-hand-only", action="store_true")
    return parser.parse_args()


def main() -> None:
    options = options_of(__doc__)
    for name in options.jobs or EVERYDAY:
        with tempfile.TemporaryDirectory() as folder:
            if data := EVERYDAY[name].data:
                run(Path(folder), sys.executable, JOBS / "data.py", data)
            measure(name, EVERYDAY[name], Path(folder), options)


if __name__ == "__main__":
    main()
