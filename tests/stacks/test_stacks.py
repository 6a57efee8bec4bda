"""Real libraries, unmodified, on generated data and with no network. `make test-stacks` runs these.

It writes the manual's table to build/stacks.md.
"""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest
from conftest import pythons

from stacks import environments
from stacks.libraries import LIBRARIES

pytestmark = [pytest.mark.stacks, pytest.mark.cold]
JOBS = Path(__file__).parents[1] / "stacks/jobs"
TABLE = Path(__file__).parents[2] / "build/stacks.md"
OFFLINE = ["unshare", "--net", *["--map-root-user"] * bool(os.geteuid())]
OFFLINE += ["sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def install(shell, library):
    shutil.copytree(JOBS, shell.folder, dirs_exist_ok=True)
    if not library.is_system:
        programs = environments.built(library.environment)
    else:
        for file in JOBS.with_name("systems").joinpath(library.environment).glob("*.*"):
            shutil.copyfile(file, shell.folder / file.name)
        pins = shell.folder / "requirements.txt"
        version = re.search(r"Python (3\.\d+)", pins.read_text())[1]
        python = next(each for each in pythons() if f"/{version}." in str(each))
        programs = environments.built_from_pins(library.environment, pins, python)
    # With these two files, Ray asks no metadata service and Ultralytics fetches no font.
    for name in ("ray_bootstrap_config.yaml", "home/Ultralytics/Arial.ttf"):
        (shell.folder / "home" / name).parent.mkdir(parents=True, exist_ok=True)
        (shell.folder / "home" / name).touch()
    shell.env |= {
        "PATH": f"{programs}:{shell.env['PATH']}",
        "HOME": str(shell.folder / "home"),
        "YOLO_CONFIG_DIR": str(shell.folder / "home/home"),
        "YOLO_OFFLINE": "true",
        "HF_HUB_OFFLINE": "1",
        "NO_GCE_CHECK": "true",
        "RAY_USAGE_STATS_ENABLED": "0",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    del shell.env["PYTHONPATH"]


def watched(shell, command):
    whyidle = [sys.executable, "-m", "whyidle", "run", "-o", "report.json", "--save", "saved", "--"]
    # A system's recipe makes its data first, and takes what it is run under from WRAP.
    shell.env["WRAP"] = " ".join(whyidle)
    prefix = [] if command.startswith("sh ") else whyidle
    outcome = shell.execute(*OFFLINE, *prefix, *command.split(), timeout=900)
    assert outcome.code == 0 and "switched off" not in outcome.stderr, outcome.stderr
    print(outcome.stderr[-2500:])
    return outcome


def compared(outcome, library):
    """The steps that whyidle missed, and its rate as a multiple of the library's own."""
    steps, key, own = library.own_log(outcome.stdout + outcome.stderr)
    throughput = outcome.report["throughput"]
    ratio = (throughput[key] or 0) / own
    return steps - throughput["steps"], 1 / ratio if key == "step_ms" else ratio


@pytest.mark.parametrize("name", LIBRARIES)
def test_steps_rate_and_verdict(shell, name):
    library = LIBRARIES[name]
    install(shell, library)
    healthy = watched(shell, library.healthy)
    faulty = watched(shell, library.faulty or f"{library.healthy} --fault")
    missed, ratios = zip(*(compared(each, library) for each in (healthy, faulty)), strict=True)
    where = [place for each in faulty.report["findings"][:1] for place in each["where"]]
    has_line = any("# blame" in (place["code"] or "") for place in where[:1])
    row = [
        name,
        "exact" if not any(missed) else f"{max(missed, key=abs)} missed",
        " and ".join(f"{each:.2f}" for each in ratios),
        ", ".join(f"`{each}`" for each in healthy.rules or [healthy.report["verdict"]]),
        f"`{faulty.report['verdict']}`, {'on its' if has_line else 'on another'} line",
    ]
    TABLE.parent.mkdir(exist_ok=True)
    with TABLE.open("a") as table:
        print(f"| {' | '.join(row)} |", file=table)
    assert faulty.report["verdict"] == library.rule and has_line, row
    assert set(healthy.rules) <= set(library.true_findings), row
    assert not any(missed) and ratios == pytest.approx((1, 1), abs=0.1), row
