import json
import os
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

JOBS = Path(__file__).parent / "jobs"
DRIVER = "libnvidia-ml.so.1"
WHYIDLE = [sys.executable, "-m", "whyidle"]


def pythons():
    """Every other interpreter that is installed, oldest first."""
    found = [*Path.home().glob(".pyenv/versions/[23].*/bin/python")]
    found.sort(key=lambda path: [int(n) for n in path.parents[1].name.split(".")[:2]])
    return found or [Path(sys.executable)]


@dataclass
class Outcome:
    code: int
    stdout: str
    stderr: str
    report: dict | None

    @property
    def rules(self):
        return [finding["rule"] for finding in self.report["findings"]]

    @property
    def in_force(self):
        """The fixes that the job read back."""
        notes = [note for note in self.report["notes"] if note.startswith("In force: ")]
        return {fix for note in notes for fix in note[len("In force: ") : -1].split(", ")}

    def per_step(self, rate):
        throughput = self.report["throughput"]
        return throughput[rate] * throughput["step_ms"] / 1000


class Shell:
    """Runs whyidle as a user does, in a folder of its own."""

    def __init__(self, folder):
        self.folder = folder
        path = os.pathsep.join(filter(None, [str(JOBS), os.environ.get("PYTHONPATH")]))
        self.env = os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"}

    def execute(self, *command, **options):
        report = self.folder / "report.json"
        report.unlink(missing_ok=True)
        done = subprocess.run(
            list(map(str, command)),
            cwd=self.folder,
            env=self.env,
            capture_output=True,
            text=True,
            timeout=300,
            **options,
        )
        written = json.loads(report.read_text()) if report.exists() else None
        return Outcome(done.returncode, done.stdout, done.stderr, written)

    def whyidle(self, *arguments, **options):
        return self.execute(*WHYIDLE, *arguments, **options)

    def run(self, *command, flags=()):
        return self.whyidle("run", "-o", "report.json", *flags, "--", *command)

    def python(self, *arguments, flags=()):
        return self.run(sys.executable, *arguments, flags=flags)

    def write(self, *sources, name="job.py"):
        path = self.folder / name
        path.write_text("\n".join(map(textwrap.dedent, sources)))
        return path

    def script(self, *sources, flags=()):
        """Watch a script that must succeed, with every hook intact."""
        outcome = self.python(self.write(*sources), flags=flags)
        assert outcome.code == 0, outcome.stderr
        assert "switched off" not in outcome.stderr
        return outcome

    def applying(self, fixes, *sources):
        self.write(f"fixes = {json.dumps(fixes.split())}", name="whyidle.toml")
        return self.script(*sources, flags=["--light", "--apply", "whyidle.toml"])


@pytest.fixture
def shell(tmp_path):
    return Shell(tmp_path)


@pytest.fixture(scope="session")
def corpus():
    if not os.environ.get("WHYIDLE_CORPUS"):
        pytest.skip("WHYIDLE_CORPUS is not set")
    return Path(os.environ["WHYIDLE_CORPUS"])


@pytest.fixture(scope="session")
def oldest_python():
    """The oldest that the probe supports."""
    return next(str(each) for each in pythons() if "/versions/2." not in str(each))


@pytest.fixture(scope="session")
def stand_in_library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nvml")
    source = Path(__file__).with_name("nvml_stand_in.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", folder / DRIVER, source], check=True)
    return folder


@pytest.fixture
def driver(shell, stand_in_library):
    """Gives the shell's machine these GPUs, one line each. nvml_stand_in.c has the format."""
    state = shell.folder / "gpus"
    shell.env |= {"LD_LIBRARY_PATH": str(stand_in_library), "NVML_STATE": str(state)}
    shell.env.pop("CUDA_VISIBLE_DEVICES", None)
    return lambda *gpus: state.write_text("\n".join(gpus))


@pytest.fixture(autouse=True, scope="session")
def no_real_driver(request, tmp_path_factory):
    """Beside a real GPU, every job here that trains on the CPU would be told not-on-gpu."""
    if request.config.option.markexpr != "gpu":
        folder = tmp_path_factory.mktemp("no-driver")
        (folder / DRIVER).touch()
        paths = [str(folder), os.environ.get("LD_LIBRARY_PATH")]
        os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, paths))
