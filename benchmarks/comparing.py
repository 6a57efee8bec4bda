"""How often compare is right.

edits   Compares right and subtly wrong edits of the jobs in edit_jobs/ with their originals.
null    Compares a job with itself, two comparisons at once, so that each has other load.
gate    Counts how often a planted slowdown of 10% fails --fail-slower 5%.
saved   Compares saved runs of one job with each other.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import whyidle.api

JOBS = Path(__file__).with_name("edit_jobs")
WHYIDLE = [sys.executable, "-m", "whyidle"]

LOAD, SCALE = "picture = load(name)", "(picture - 100) / 20"
CACHED = "picture = self.cache[{0}] = self.cache[{0}] if {0} in self.cache else load(name)"
LOOP = "sum(-scores[n].log_softmax(0)[y[n]] for n in range(len(y))) / len(y)"
VECTORISED = (LOOP, "nn.functional.cross_entropy(scores, y)")
TRIMMED = ("width = 48", "width = max(len(each) for each, _ in batch)")
FUSED = ("weight_decay=0.1", "weight_decay=0.1, fused=True")
ATTENTION = "scores.softmax(-1) @ value"
LEFT_ON = ("    model.train()\n", "")
# Each has its job, and then texts with their replacements.
RIGHT = {
    "a cache": ("pictures", LOAD, CACHED.format("name")),
    "a vectorised loss": ("pictures", *VECTORISED),
    "scaling whole batches": ("pictures", SCALE, "picture", "model(x)", "model((x - 100) / 20)"),
    "loader workers": ("pictures", "shuffle=True", "shuffle=True, num_workers=1"),
    "channels last": ("pictures", "head)\n", "head).to(memory_format=torch.channels_last)\n"),
    "larger validation batches": ("pictures", "100]), 10)", "100]), 64)"),
    "trimmed padding": ("sentences", *TRIMMED),
    "a fused optimizer": ("sentences", *FUSED),
    "fused attention": (
        "sentences",
        ATTENTION,
        "nn.functional.scaled_dot_product_attention(query, key, value, seen)",
    ),
    "mixed precision": (
        "sentences",
        "    def forward",
        "    @torch.autocast('cpu')\n    def forward",
        "self.drop(pooled))",
        "self.drop(pooled)).float()",
    ),
}
WRONG = {
    "a mask that is off by one": (
        "sentences",
        "real[:, None]",
        "(real | real.roll(1, 1))[:, None]",
    ),
    "a mean over padding": ("sentences", *TRIMMED, "real.sum(1, keepdim=True)", "ids.shape[1]"),
    "evaluation mode left on": ("sentences", *FUSED, *LEFT_ON),
    "dropout on in validation": ("sentences", "    model.eval()\n", ""),
    "no gradient to the keys": ("sentences", "key.transpose", "key.detach().transpose"),
    "a cache key that repeats once": ("pictures", LOAD, CACHED.format("(index % 799)")),
    "a cache changed in place": (
        "pictures",
        LOAD,
        CACHED.format("name"),
        SCALE,
        "picture.sub_(100).div_(20)",
    ),
    "a dropped sample": ("pictures", "return len(self.names)", "return len(self.names) - 1"),
    "a dropped last batch": (
        "pictures",
        *VECTORISED,
        "shuffle=True",
        "shuffle=True, drop_last=True",
    ),
    "frozen batch statistics": ("pictures", *VECTORISED, *LEFT_ON),
}


def compared(folder: str, old: str, *new: str, flags: tuple[str, ...] = ()) -> tuple[int, dict]:
    command = [*WHYIDLE, "compare", *flags, "-o", "report.json", "--against"]
    command += [f"{sys.executable} {old}", "--", sys.executable, *new]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode < 2 and Path(folder, "report.json").exists(), done.stderr
    return done.returncode, json.loads(Path(folder, "report.json").read_text())


def edited(job: str, *texts: str) -> str:
    source = (JOBS / f"{job}.py").read_text()
    for old, new in zip(texts[::2], texts[1::2], strict=True):
        assert old in source, old
        source = source.replace(old, new)
    return source


def edits(options: argparse.Namespace) -> None:
    for name, (job, *texts) in (RIGHT | WRONG).items():
        if options.only not in name:
            continue
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "old.py").write_text(edited(job))
            Path(folder, "new.py").write_text(edited(job, *texts))
            _, report = compared(folder, "old.py", "new.py", flags=("--budget", options.budget))
        is_right = (report["results"] == "different") == (name in WRONG) and report["results"]
        print(f"{'right' if is_right else 'WRONG'}  {name}: {report['summary']}", flush=True)


def steady(slowdown: float, flags: tuple[str, ...]) -> tuple[int, dict, float]:
    with tempfile.TemporaryDirectory() as folder:
        job, began_s = str(JOBS / "steady.py"), time.monotonic()
        code, report = compared(folder, f"{job} 0", job, str(slowdown), flags=flags)
    return code, report, time.monotonic() - began_s


def null(options: argparse.Namespace) -> None:
    with ThreadPoolExecutor(options.at_once) as pool:
        flags = [("--budget", options.budget)] * (options.count or 100)
        reports = []
        for _, report, _ in pool.map(steady, itertools.repeat(0), flags):
            print("   ", report["summary"], flush=True)
            reports.append(report)
    wrong = [n for n in reports if (n["outcome"], n["results"]) != ("no-difference", "identical")]
    print(f"{len(wrong)} of {len(reports)} identical pairs were called different")


def gate(options: argparse.Namespace) -> None:
    # Otherwise malloc's trimming adds a difference of its own, and the slowdown is not 10%.
    os.environ |= {"MALLOC_TRIM_THRESHOLD_": str(2**28), "MALLOC_MMAP_THRESHOLD_": str(2**25)}
    for _ in range(options.count or 10):
        code, report, took_s = steady(0.1, ("--fail-slower", "5%"))
        print(f"exit code {code} after {took_s:.0f} s: {report['summary']}", flush=True)


def saved(options: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(options.at_once) as pool:
        places = [Path(folder, str(number)) for number in range(options.count or 15)]
        job = ["--", sys.executable, JOBS / "steady.py", "0"]
        commands = ([*WHYIDLE, "run", "--steps", "300", "--save", n, *job] for n in places)
        list(pool.map(lambda each: subprocess.run(each, capture_output=True, check=True), commands))
        reports = [whyidle.api.compare(*pair) for pair in itertools.combinations(places, 2)]
    wrong = sum(each.outcome != "no-difference" for each in reports)
    print(f"{wrong} of {len(reports)} pairs of {len(places)} saved runs were called different")


def main() -> None:
    parts = {each.__name__: each for each in (edits, null, saved, gate)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART")
    parser.add_argument("--budget", default="30s")
    parser.add_argument("--count", type=int)
    parser.add_argument("--at-once", type=int, default=2)
    parser.add_argument("--only", default="", help="the edits with this in their name")
    options = parser.parse_args()
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    for name in options.parts or parts:
        parts[name](options)


if __name__ == "__main__":
    main()
