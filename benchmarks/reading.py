"""How fast, and in how much memory, whole processes read large traces.

    reading.py TRACE [--bare bare_decode.py] [--hta PYTHON] [--large]

TRACE is plain JSON. --hta names an interpreter that has HolisticTraceAnalysis. --large also makes
and reads a trace of 100 MB, one of 1 GB, and a folder of 256 ranks.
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

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from traces import Trace

EXPLAIN = [sys.executable, "-m", "whyidle", "explain"]
HTA = """
import sys
from hta.trace_analysis import TraceAnalysis
analysis = TraceAnalysis(trace_files={0: sys.argv[1]}, trace_dir="/")
analysis.get_temporal_breakdown(visualize=False)
analysis.get_idle_time_breakdown(visualize=False)
"""


def measure(command: list) -> tuple[float, float]:
    """Seconds, and the peak MiB of the largest process."""
    started_s = time.perf_counter()
    job = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(job.pid, 0)
    if status:
        sys.exit(f"{command[:4]} failed")
    return time.perf_counter() - started_s, usage.ru_maxrss / 1024


def in_turn(commands: dict[str, list], rounds: int) -> None:
    runs = [[measure(command) for command in commands.values()] for _ in range(rounds)]
    for number, name in enumerate(commands):
        seconds, mib = (statistics.median(each[number][part] for each in runs) for part in (0, 1))
        ratio = statistics.median(each[number][0] / each[0][0] for each in runs)
        print(f"| {name} | {seconds:.2f} s | {ratio:.2f}× the first | {mib:,.0f} MiB |", flush=True)


def write_trace(path: Path, size_bytes: int, rank: int = 0) -> None:
    """One step, repeated with later times and new ids."""
    step = Trace()
    step.fetch(3000)
    for number in range(500):
        step.launch(5 + number % 20)
    step.launch(400, "ncclKernel_AllReduce")
    step.sync()
    step.add("user_annotation", "ProfilerStep#", 1000, step.now - 1000)
    with path.open("w") as file:
        file.write(json.dumps({"distributedInfo": {"rank": rank}, "traceEvents": []})[:-2])
        number = 0
        while file.tell() < size_bytes:
            events = [
                event
                | {"ts": event["ts"] + number * step.now}
                | {"name": event["name"] + str(number) * event["name"].endswith("#")}
                | {
                    "args": {
                        key: value + number * 10_000 * (key == "correlation")
                        for key, value in event["args"].items()
                    }
                }
                for event in step.events
            ]
            file.write("," * bool(number) + json.dumps(events, indent=1)[1:-1])
            number += 1
        file.write("]}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("trace", type=Path)
    parser.add_argument("--bare", type=Path)
    parser.add_argument("--hta")
    parser.add_argument("--large", action="store_true")
    options = parser.parse_args()
    commands = {"whyidle": [*EXPLAIN, options.trace]}
    if options.bare:
        commands["Bare decode"] = [sys.executable, options.bare, options.trace]
    if options.hta:
        commands["HTA"] = [options.hta, "-c", HTA, options.trace.absolute()]
    in_turn(commands, 5)
    if options.large:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            for size_mb in (100, 1000):
                write_trace(folder / f"{size_mb} MB", size_mb * 10**6)
            in_turn({path.name: [*EXPLAIN, path] for path in sorted(folder.iterdir())}, 2)
            for rank in range(256):
                write_trace(folder / f"rank{rank}.json", 5 * 10**6, rank)
            in_turn({"256 ranks of 5 MB": [*EXPLAIN, folder]}, 1)


if __name__ == "__main__":
    main()
