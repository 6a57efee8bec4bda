"""All that needs a real GPU, in parts that each end within nine minutes, the most telling first.

    gpu_check.py [PART...] [--out DIR]

It installs nothing and needs no network.
"""

import argparse
import contextlib
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import pynvml

ROOT = Path(__file__).resolve().parents[1]
PART_S = 510
START_S, TRAINING_S, ENDING_S = 90, 12, 20
# The end of a run is long past its profiler window.
COMPARED_S = 4


@contextlib.contextmanager
def started(command: list, **options: object) -> Iterator[subprocess.Popen]:
    with subprocess.Popen(command, start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def within(seconds: float, command: list) -> bool:
    with started(command, cwd=ROOT) as process:
        try:
            return process.wait(seconds) == 0
        except subprocess.TimeoutExpired:
            print(f"\nStopped after {seconds:.0f} s, unfinished.", flush=True)
            return False


def tests(*selection: str) -> bool:
    options = ["-m", "gpu", "-v", "--tb=short", "-p", "no:cacheprovider"]
    return within(PART_S, [sys.executable, "-m", "pytest", *options, *selection])


def record(job: Path, out: Path) -> bool:
    """Keeps its recording, its report and the driver's own readings."""
    out.mkdir(parents=True, exist_ok=True)
    gpu, readings, log = pynvml.nvmlDeviceGetHandleByIndex(0), [], out / "output.txt"
    run = [sys.executable, "-m", "whyidle", "run", "--save", out, "-o", out / "report.json"]
    with tempfile.TemporaryDirectory() as folder, log.open("w") as file:
        streams = {"stdout": file, "stderr": file, "cwd": folder}
        with started([*run, "--", sys.executable, job], **streams) as process:
            until_s, training = time.monotonic() + START_S, False
            while process.poll() is None and time.monotonic() < until_s:
                readings.append((time.time(), pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu))
                if not training and "training began" in log.read_text(errors="replace"):
                    until_s, training = time.monotonic() + TRAINING_S, True
                time.sleep(0.2)
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(ENDING_S)
    rows = "".join(f"{at_s:.2f},{percent}\n" for at_s, percent in readings)
    (out / "nvml.csv").write_text("unix_s,utilization.gpu\n" + rows)
    report = json.loads((out / "report.json").read_text()) if training else None
    ledger = report and report["devices"] and report["devices"][0]["ledger"]
    if not ledger:
        print(
            f"{job.name}: no ledger; {log.read_text(errors='replace').strip()[-300:]}", flush=True
        )
        return False
    computing = ledger["causes_ms"].get("compute", 0) / ledger["span_ms"]
    busy = statistics.mean(each for at_s, each in readings if at_s > readings[-1][0] - COMPARED_S)
    print(f"{job.name}: {report['verdict']}; ledger {computing:.0%}, NVML {busy:.0f}%", flush=True)
    return True


def workloads(out: Path, half: int) -> bool:
    jobs = sorted((ROOT / "benchmarks" / "workloads").glob("*.py"))[half::2]
    pynvml.nvmlInit()
    last_start_s = time.monotonic() + PART_S - START_S - TRAINING_S - ENDING_S
    done = [record(job, out / job.stem) for job in jobs if time.monotonic() < last_start_s]
    if len(done) < len(jobs):
        print("No time was left for", *(job.name for job in jobs[len(done) :]))
    return all(done) and len(done) == len(jobs)


PARTS = {
    "ledger": lambda _: tests("tests/gpu/test_gpu.py", "-k", "not twin and not tuning"),
    "workloads-1": lambda out: workloads(out, 0),
    "fixes": lambda _: tests("tests/gpu/test_gpu_fixes.py", "-k", "not compile"),
    "workloads-2": lambda out: workloads(out, 1),
    "switching": lambda _: tests("tests/gpu/test_gpu_switching.py", "tests/gpu/test_gpu_auto.py"),
    "feed": lambda _: tests("tests/gpu/test_gpu_feed.py", "tests/gpu/test_gpu_rollouts.py"),
    "compare": lambda _: tests("tests/gpu/test_gpu_compare.py"),
    "everyday": lambda _: tests("tests/gpu/test_gpu_everyday.py", "tests/gpu/test_gpu_verdicts.py"),
    "twins": lambda _: tests("tests/gpu/test_gpu.py", "-k", "twin or tuning"),
    "compile": lambda _: tests("tests/gpu/test_gpu_fixes.py", "-k", "compile"),
    "examples": lambda _: within(
        PART_S, [sys.executable, "benchmarks/examples.py", "--seconds", "15", "--rounds", "1"]
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "gpu-check")
    options = parser.parse_args()
    if unknown := set(options.parts) - PARTS.keys():
        parser.error(f"there is no part {unknown.pop()}; the parts are {', '.join(PARTS)}")
    failed = []
    for name in options.parts or PARTS:
        print(f"== {name}", flush=True)
        if not PARTS[name](options.out.resolve()):
            failed.append(name)
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
