"""How well the report's figures hold.

gains     The gain that each planted fault's finding states, against its cured twin's.
what-if   `what_if` against runs with a device twice as fast, and with two cores for one. Run it
          under simgpu/simgpu: it checks the replay, and is no measurement of any GPU.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

ROOT = Path(__file__).parents[1]
JOBS, WORKLOADS = ROOT / "tests/jobs", ROOT / "benchmarks/workloads"
SIMULATED = ["vit_well_fed", "bert_trainer", "tabular_rows", "segmentation_metric", "video_clips"]


def report(
    script: Path, *arguments: str, flags: tuple = (), cores: str = "", **variables: str
) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "whyidle", "run", *flags, "-o", "report.json", "--"]
        command = ["taskset", "-c", cores] * bool(cores) + command + [sys.executable, str(script)]
        path = os.pathsep.join(filter(None, [str(JOBS), os.environ.get("PYTHONPATH")]))
        variables = os.environ | {"PYTHONPATH": path} | variables
        subprocess.run([*command, *arguments], cwd=folder, env=variables, capture_output=True)
        return json.loads(Path(folder, "report.json").read_text())


def gain(before: dict, after: dict) -> float:
    rates = before["throughput"], after["throughput"]
    if all(each["samples_per_s"] for each in rates):
        return rates[1]["samples_per_s"] / rates[0]["samples_per_s"]
    return rates[0]["step_ms"] / rates[1]["step_ms"]


def median(figures: Iterable[float | None]) -> float:
    return statistics.median([*filter(None, figures)] or [math.nan])


def gains(only: list[str], rounds: int) -> None:
    for job in sorted((JOBS / "faults").glob("*.py")):
        if only and job.stem not in only:
            continue
        pairs = [(report(job), report(job, "--fixed", flags=("--light",))) for _ in range(rounds)]
        # Other load only ever slows a run.
        faulty, cured = (
            min(runs, key=lambda n: n["throughput"]["step_ms"]) for runs in zip(*pairs, strict=True)
        )
        stated = next((each["at_most"] for each in faulty["findings"]), None) or math.nan
        true = gain(faulty, cured)
        print(
            f"{job.stem}: stated {stated}, true {true:.2f}, ratio {true / stated:.2f}", flush=True
        )


def what_if(only: list[str], rounds: int) -> None:
    os.environ["SIMGPU_PACED"], steps = "1", ("--steps", "50")
    for name in only or SIMULATED:
        job, light = WORKLOADS / f"{name}.py", (*steps, "--light")
        pairs = {"gpu_2x": [], "cores_2x": []}
        for _ in range(rounds):
            one_core, plain = report(job, flags=steps, cores="0"), report(job, flags=steps)
            pairs["gpu_2x"].append((plain, report(job, flags=light, SIMGPU_SPEED="2")))
            pairs["cores_2x"].append((one_core, plain))
        for key, own in pairs.items():
            said = median((before["what_if"] or {}).get(key) for before, _ in own)
            true = median(gain(*each) for each in own)
            print(f"{name}: {key} {said:.2f} against {true:.2f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("part", choices=["gains", "what-if"])
    parser.add_argument("only", nargs="*", metavar="JOB")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    {"gains": gains, "what-if": what_if}[options.part](options.only, options.rounds)
