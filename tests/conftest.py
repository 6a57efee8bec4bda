import contextlib
import ctypes
import json
import os
import subprocess
import sys
import tempfile
import textwrap
from dataclasses import dataclass
from pathlib import Path

import preloaded
import psutil
import pytest
from hypothesis import settings

from whyidle.fixes.entry import Candidate
from whyidle.model.plan import Block, Setup
from whyidle.sandbox.workspace import open_workspace
from whyidle.tune import blocks, checks
from whyidle.tune.evaluation import Evaluation
from whyidle.tune.examination import Baseline, Examination
from whyidle.tune.policy import Policy
from whyidle.tune.runner import Runner
from whyidle.tune.sandboxed import SandboxLauncher
from whyidle.tune.tally import Tally

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

JOBS = Path(__file__).parent / "jobs"
DRIVER = "libnvidia-ml.so.1"
SIMULATED = "SIMGPU_METERS" in os.environ
WHYIDLE = [sys.executable, "-m", "whyidle"]


def pythons():
    """Every other interpreter that is installed, oldest first."""
    found = [*Path.home().glob(".pyenv/versions/[23].*/bin/python")]
    found.sort(key=lambda path: [int(n) for n in path.parents[1].name.split(".")[:2]])
    return found or [Path(sys.executable)]


def kernel_offers(method):
    """Asked without the product, so that a fault of the product's is never taken for a lack."""
    if method == "landlock":
        return ctypes.CDLL(None).syscall(444, None, ctypes.c_size_t(0), 1) > 0
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        overlay = "mkdir l u w; mount -t overlay -o lowerdir=l,upperdir=u,workdir=w x l; umount l"
        inside = ["sh", "-ec", overlay if method == "overlay" else "true"]
        unshare = ["unshare", "--mount", *["--map-root-user"] * bool(os.geteuid()), *inside]
        return subprocess.run(unshare, cwd=folder, capture_output=True).returncode == 0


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


def running_commands():
    """A process that has ended, but has not been reaped, has no command line."""
    return [each.info["cmdline"] or [] for each in psutil.process_iter(["cmdline"])]


class Shell:
    """Runs whyidle as a user does, in a folder of its own."""

    cold = False  # Whether every process starts afresh. See preloaded.py.

    def __init__(self, folder):
        self.folder = folder
        path = os.pathsep.join(filter(None, [str(JOBS), os.environ.get("PYTHONPATH")]))
        self.env = os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"}
        self.env.pop("PYTHONDONTWRITEBYTECODE", None)

    def execute(self, *command, **options):
        report, command = self.folder / "report.json", list(map(str, command))
        report.unlink(missing_ok=True)
        server, *order = (None,) if options else self.preloaded(command)
        if server:
            ended = server.run(*order, timeout=300)
        else:
            options = {"capture_output": True, "errors": "replace", "timeout": 300} | options
            done = subprocess.run(command, cwd=self.folder, env=self.env, **options)
            ended = done.returncode, done.stdout, done.stderr
        return Outcome(*ended, json.loads(report.read_text()) if report.exists() else None)

    def preloaded(self, command):
        """A server that can run the command, if there is one, and its order."""
        whyidle = command[len(WHYIDLE) :] if command[: len(WHYIDLE)] == WHYIDLE else None
        job = command if whyidle is None else []
        if whyidle and whyidle[0] == "run" and "--" in whyidle:
            job = whyidle[whyidle.index("--") + 1 :]
        is_script = (
            job[:1] == [sys.executable] and job[1].endswith(".py") and "/refuse" not in job[1]
        )
        framework = (
            preloaded.framework_of(self.folder / job[1], self.env) if is_script else "nothing"
        )
        if self.cold or (framework == "nothing" and whyidle is None):
            return (None,)
        job = job[1:] if framework != "nothing" else None
        return preloaded.server_for(framework, self.env), self.folder, self.env, whyidle, job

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


def pytest_addoption(parser):
    parser.addoption("--cold", action="store_true", help="import each job's framework afresh")
    parser.addoption("--repin", action="store_true", help="rewrite the files in tests/golden")


def pytest_configure(config):
    Shell.cold = config.option.cold or config.option.markexpr.startswith(("gpu", "installs"))


def pytest_sessionfinish():
    for server in preloaded.servers.values():
        server.close()


@pytest.fixture
def shell(tmp_path, request):
    shell = Shell(tmp_path)
    shell.cold |= bool(request.node.get_closest_marker("cold"))
    if request.node.get_closest_marker("whole_exit"):
        shell.env["WHOLE_EXIT"] = "1"
    if SIMULATED:
        # Meters of its own, or NVML would count the jobs of other tests.
        shell.env["SIMGPU_METERS"] = str(shell.write("", name="meters"))
        if request.node.get_closest_marker("paced"):
            shell.env["SIMGPU_PACED"] = "1"
    return shell


@pytest.fixture
def evaluation(shell, monkeypatch):
    """Gives what tries fixes on a script, which is started unprotected and barely diagnosed."""
    monkeypatch.chdir(shell.folder)
    monkeypatch.setattr(checks, "CHECKED_S", 0.2)
    monkeypatch.setattr(blocks, "SHARE_OF_START", 0)

    def evaluation(*sources, allowed="optimisation", source="user", prefix=()):
        for name, value in shell.env.items():
            monkeypatch.setenv(name, value)
        command = [sys.executable, *prefix, shell.write(*sources).name, "{flag}"]
        workspace = cleanup.enter_context(open_workspace())
        if not shell.cold:
            workspace.start = preloaded.Trial
        runner, flags = Runner(SandboxLauncher(command, workspace), 250), {"flag": "plain"}
        cleanup.callback(runner.close)
        plain = runner.start(Setup(flags=flags), Block(3, 24, checks=True, keeps_snapshot=True))
        baseline = Baseline(Setup({}, flags, plain.loader and plain.loader.identity))
        rhythm = blocks.Rhythm(plain.step_s, 1, False)
        examined = Examination(baseline, None, None, None, plain, rhythm, [plain])
        tally = Tally(runner, print, print, examined=[examined])
        checking = checks.Checks(runner, examined, policy := Policy(allowed))
        return Evaluation(tally, policy, examined, checking, Candidate([], source))

    with contextlib.ExitStack() as cleanup:
        yield evaluation


def pytest_runtest_setup(item):
    if not item.get_closest_marker("gpu"):
        return
    import torch

    if not torch.cuda.is_available():
        pytest.exit("these tests need a CUDA build of torch and a GPU that it can see", 1)
    for need in (name for marker in item.iter_markers("needs") for name in marker.args):
        if need == "two GPUs" and torch.cuda.device_count() < 2:
            pytest.skip("there is only one GPU")
        if need != "two GPUs" and SIMULATED:
            pytest.skip(f"the simulator has no {need}")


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
    if not request.config.option.markexpr.startswith("gpu"):
        folder = tmp_path_factory.mktemp("no-driver")
        (folder / DRIVER).touch()
        paths = [str(folder), os.environ.get("LD_LIBRARY_PATH")]
        os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, paths))
