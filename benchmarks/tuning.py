"""How well tune cures planted faults, and how often it is wrong. It takes about an hour.

cures   Tunes each fault, then runs the result against each cure by hand, in turns.
null    Tunes a fix that takes effect and gains nothing, beside a process that loads the machine.
gain    Tunes a flag that takes 15% off the arithmetic.
files   Tunes a script that overwrites and deletes its outputs, with and without namespaces.
systems Tunes flair and OpenNMT-py, given a folder that holds both with their environments.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

WHYIDLE = [sys.executable, "-m", "whyidle"]
FAULTY = [sys.executable, str(Path(__file__).with_name("faults.py"))]
REFUSE = [sys.executable, str(Path(__file__).parents[1] / "tests" / "refuse.py"), "unshare"]
# For each fault: the steps that time it once cured, and the cures to choose the best from.
CURES = {
    "busy-input": (150, ["1", "2"]),
    "waiting-input": (250, ["8", "16"]),
    "restart": (200, ["yes"]),
    "threads": (300, ["1", "2"]),
    "debug": (300, ["yes"]),
    "gc": (300, ["yes"]),
    "padding": (250, ["yes"]),
    "small-batch": (80, ["512", "2048"]),
}
ROUNDS = 3

PLAIN = """
import sys, torch
torch.set_num_threads(1)
weight, x = torch.randn(256, 256, requires_grad=True), torch.randn(64, 256)
while True:
    for _ in range(int(sys.argv[1])):
        x @ weight.detach()
    torch.nn.functional.linear(x[:4], weight).square().mean().backward()
    weight.detach().sub_(1e-3 * weight.grad)
    weight.grad = None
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
    found = (
        f"{best['speedup']:.2f}× {best['interval']} {' '.join(best['fixes'])}" if best else "none"
    )
    return f"{found}, in {tuning['elapsed_s']:.0f} s"


def cures(options: argparse.Namespace) -> None:
    for fault in options.faults:
        steps, by_hand = CURES[fault]
        with tempfile.TemporaryDirectory() as folder:
            tuning = tune(["--budget", "3m"], [*FAULTY, fault], folder)
            run = [*WHYIDLE, "run", "--light", "--steps", str(steps)]
            arms = [([*run, "--apply", "tuned"], [*FAULTY, fault])]
            arms += [(run, [*FAULTY, fault, cure]) for cure in by_hand]
            rates = [
                [report_of(*arm, folder)["throughput"]["samples_per_s"] for arm in arms]
                for _ in range(ROUNDS)
            ]
        share = min(statistics.median(r[0] / r[n] for r in rates) for n in range(1, len(arms)))
        print(f"{fault:<14} {share:4.0%} of the best by hand: {described(tuning)}", flush=True)


def wins(flags: list[str], argument: str, count: int, at_once: int) -> list[dict]:
    def one(_number: int) -> dict:
        with tempfile.TemporaryDirectory() as folder:
            return tune(flags, [sys.executable, "-c", PLAIN, argument], folder)

    with ThreadPoolExecutor(at_once) as pool:
        trials = [each["trials"][0] for each in pool.map(one, range(count))]
    assert not [each for each in trials if each["outcome"] in ("rejected", "failed")], trials
    print("   ", *(f"{each['speedup']:.2f}× in {each['rounds']} rounds;" for each in trials))
    return [each for each in trials if each["outcome"] == "faster"]


def null(options: argparse.Namespace) -> None:
    with subprocess.Popen([sys.executable, "-c", BURSTS]) as load:
        try:
            false_wins = wins(["--try", "gc=freeze"], "100", options.count or 40, at_once=2)
        finally:
            load.kill()
    print(f"a useless fix won {len(false_wins)} of {options.count or 40} tunings under load")


def gain(options: argparse.Namespace) -> None:
    found = wins(["--vary", "work=116,100"], "{work}", options.count or 10, at_once=1)
    speedups = sorted(each["speedup"] for each in found)
    print(f"a 15% gain was proven in {len(found)} of {options.count or 10} tunings: {speedups}")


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
        print(f"{name}: {tuning['summary']} In {tuning['elapsed_s']:.0f} s.")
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
    parser.add_argument("parts", nargs="*", default=["cures", "null", "gain", "files"])
    parser.add_argument("--faults", nargs="*", default=list(CURES))
    parser.add_argument("--count", type=int, help="of tunings, for null and gain")
    parser.add_argument("--systems", nargs="*", default=["opennmt", "flair", "textgenrnn"])
    parser.add_argument("--folder", type=Path, help="for systems")
    options = parser.parse_args()
    for name in options.parts:
        parts[name](options)


if __name__ == "__main__":
    main()
