"""How well the report's figures hold.

gains     The gain that each planted fault's finding states, against its cured twin's.
what-if   `what_if` against runs with a device twice as fast, and with two cores for one. Run it
          under simgpu/simgpu: it checks the replay, and is no measurement of any GPU.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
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


def gains(only: list[str]) -> None:
    for job in sorted((JOBS / "faults").glob("*.py")):
        if only and job.stem not in only:
            continue
        faulty, cured = report(job), report(job, "--fixed", flags=("--light",))
        stated, true = next((n["at_most"] for n in faulty["findings"]), None), gain(faulty, cured)
        ratio = f"{true / stated:.2f}" if stated else "none"
        print(f"{job.stem}: stated {stated}, true {true:.2f}, ratio {ratio}", flush=True)


def what_if(only: list[str]) -> None:
    os.environ["SIMGPU_PACED"], steps = "1", ("--steps", "50")
    for name in only or SIMULATED:
        job, light = WORKLOADS / f"{name}.py", (*steps, "--light")
        plain, one_core = report(job, flags=steps), report(job, flags=steps, cores="0")
        faster = report(job, flags=light, SIMGPU_SPEED="2")
        said = [
            (n["what_if"] or {}).get(key) for n, key in ((plain, "gpu_2x"), (one_core, "cores_2x"))
        ]
        print(
            f"{name}: gpu_2x {said[0]} against {gain(plain, faster):.2f}; "
            f"cores_2x {said[1]} against {gain(one_core, plain):.2f}",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("part", choices=["gains", "what-if"])
    parser.add_argument("only", nargs="*", metavar="JOB")
    options = parser.parse_args()
    {"gains": gains, "what-if": what_if}[options.part](options.only)
