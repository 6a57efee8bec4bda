"""What `attach` and the samplers cost. Run it on a quiet machine; it needs a C compiler."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

WHYIDLE = [sys.executable, "-m", "whyidle"]
STAND_IN = Path(__file__).parents[1] / "tests" / "nvml_stand_in.c"
TRAINER = [sys.executable, str(Path(__file__).with_name("faults.py"))]

# It answers each line with the time in which it did a fixed amount of training.
PACED = """
import sys, time, torch
torch.set_num_threads(1)
model = torch.nn.Sequential(*(torch.nn.Linear(128, 128) for _ in range(12)))
optimizer, x = torch.optim.SGD(model.parameters(), lr=1e-3), torch.randn(64, 128)
for line in sys.stdin:
    started = time.perf_counter()
    for _ in range(int(line)):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
    print(time.perf_counter() - started, flush=True)
"""


def attach_slowdowns(rounds: int) -> list[float]:
    """Short blocks in turn, with attach and its py-spy running and suspended."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", PACED], **pipes) as job:

        def block_s(steps: int = 60) -> float:
            print(steps, file=job.stdin, flush=True)
            return float(job.stdout.readline())

        block_s()
        ratios: list[float] = []
        while len(ratios) < rounds:
            command = [*WHYIDLE, "attach", str(job.pid)]
            with subprocess.Popen(
                command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
            ) as spy:
                spy.stderr.readline()
                watchers, until_s = [psutil.Process(spy.pid)], time.monotonic() + 17
                watchers += watchers[0].children()
                while time.monotonic() < until_s:
                    attached_s = block_s()
                    for each in watchers:
                        each.suspend()
                    ratios.append(attached_s / block_s())
                    for each in watchers:
                        each.resume()
                spy.terminate()
                spy.communicate()
    return ratios


def launcher_core_share(gpus: int, workers: int) -> float:
    """All that the launcher spends while a job trains: both samplers, and following its journal."""
    with tempfile.TemporaryDirectory() as folder:
        library, state = Path(folder, "libnvidia-ml.so.1"), Path(folder, "gpus")
        subprocess.run(["cc", "-shared", "-fPIC", "-o", library, STAND_IN], check=True)
        state.write_text("50 9000 0 2 1\n" * gpus)
        variables = os.environ | {"LD_LIBRARY_PATH": folder, "NVML_STATE": str(state)}
        command = [*WHYIDLE, "run", "--light", "--", *TRAINER, "waiting-input", str(workers)]
        with subprocess.Popen(
            command, env=variables, stderr=subprocess.PIPE, text=True
        ) as launcher:
            next(line for line in launcher.stderr if "verdict so far" in line)
            time.sleep(1)
            process, seconds = psutil.Process(launcher.pid), 20
            before = process.cpu_times()
            time.sleep(seconds)
            after = process.cpu_times()
            launcher.terminate()
            launcher.communicate()
    return (after.user + after.system - before.user - before.system) / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=150)
    ratios = attach_slowdowns(parser.parse_args().rounds)
    low, middle, high = statistics.quantiles(ratios)
    mean = statistics.geometric_mean(ratios)
    spread = f"median {middle:.3f}, quartiles {low:.3f} to {high:.3f}, of {len(ratios)} pairs"
    print(f"step time under attach: {mean:.3f}× ({spread})", flush=True)
    for gpus, workers in ((1, 2), (8, 8)):
        share = launcher_core_share(gpus, workers)
        print(f"launcher, {gpus} GPUs and {workers} workers: {share:.2%} of a core", flush=True)


if __name__ == "__main__":
    main()
