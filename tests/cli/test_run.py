"""`whyidle run` with any command, and with jobs that end badly."""

import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import psutil
import pytest
from conftest import WHYIDLE, pythons
from planted import BY_HAND, WITH_OPTIMIZER

import whyidle


@pytest.mark.parametrize(
    ("ending", "code"),
    [("raise ValueError('boom')", 1), ("os.kill(os.getpid(), 9)", 137), ("os._exit(7)", 7)],
)
def test_a_job_that_dies_keeps_its_exit_code_and_gets_a_report(shell, ending, code):
    job = shell.write(WITH_OPTIMIZER, f"import os\nfor _ in range(30): step()\n{ending}")
    outcome = shell.python(job)
    assert outcome.code == outcome.report["exit_code"] == code
    assert outcome.report["throughput"]["steps"] == 30
    assert {"compute", "dispatch"} <= outcome.report["devices"][0]["ledger"]["causes_ms"].keys()


def test_steps_ends_a_shell_script_before_any_save_code(shell):
    shell.write(
        WITH_OPTIMIZER,
        """
        import atexit, multiprocessing, tempfile
        scratch, draft = tempfile.TemporaryDirectory(), tempfile.NamedTemporaryFile()
        (detached := tempfile.TemporaryDirectory(prefix="kept-"))._finalizer.detach()
        tempfile.NamedTemporaryFile(prefix="kept-", delete=False)
        atexit.register(open, "atexit.pt", "w")
        try:
            for n, batch in enumerate(DataLoader(torch.randn(9999, 8), 4, num_workers=2)):
                n or print(*(worker.pid for worker in multiprocessing.active_children()))
                step(batch)
        finally:
            torch.save(model, "finally.pt")
        """,
    )
    shell.write(f"{sys.executable} job.py\ntouch afterwards.pt", name="train.sh")
    with tempfile.TemporaryDirectory() as shell.env["TMPDIR"]:  # Short enough for a socket.
        outcome = shell.run("sh", "train.sh", flags=["--steps", "12"])
        left = [name[:5] for name in os.listdir(shell.env["TMPDIR"]) if "inductor" not in name]
    assert left == ["kept-", "kept-"]
    assert outcome.code == 0 and "Traceback" not in outcome.stderr
    assert outcome.report["throughput"]["steps"] == 12
    assert outcome.report["verdict"] != "unknown"
    assert not list(shell.folder.glob("*.pt"))
    workers = [int(pid) for pid in outcome.stdout.split()]
    assert len(workers) == 2
    for pid in filter(psutil.pid_exists, workers):
        assert psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


def test_steps_leaves_a_folder_that_the_job_gave_to_multiprocessing_or_tempfile(shell):
    job = """
        import multiprocessing, os, tempfile
        multiprocessing.current_process()._config["tempdir"] = os.path.abspath("own")
        renamed = tempfile.TemporaryDirectory()
        renamed.name = os.path.abspath("own")
        for batch in DataLoader(torch.randn(999, 8), 4, num_workers=1):
            step(batch)
    """
    with tempfile.TemporaryDirectory() as folder:  # Short enough for a socket.
        shell.folder = Path(folder)
        (shell.folder / "own").mkdir()
        shell.write("1", name="own/results.csv")
        shell.script(WITH_OPTIMIZER, job, flags=["--light", "--steps", "12"])
        assert os.listdir(shell.folder / "own") == ["results.csv"]


def test_a_module_in_an_environment_without_whyidle(shell):
    import torch

    subprocess.run(
        [sys.executable, "-m", "venv", "--without-pip", shell.folder / "env"], check=True
    )
    packages = next(shell.folder.glob("env/lib/*/site-packages"))
    for package in Path(torch.__file__).parents[1].iterdir():
        if "whyidle" not in package.name and package.suffix != ".pth":
            (packages / package.name).symlink_to(package)
    check = "import importlib.util\nassert not importlib.util.find_spec('whyidle')"
    shell.write(BY_HAND, check, "for _ in range(30): step()")
    outcome = shell.run("env/bin/python", "-m", "job", flags=["--light"])
    assert outcome.code == 0 and outcome.report["throughput"]["steps"] == 30
    # With no window, nothing is known of computing, and the job is not called healthy.
    assert outcome.report["verdict"] == "unknown"
    assert "compute" not in outcome.report["devices"][0]["ledger"]["causes_ms"]


def test_a_saved_run_explains_alike_and_holds_no_secret(shell):
    shell.env["SOME_SERVICE"] = "hunter2-environment"
    job = shell.write(BY_HAND, "for _ in range(30): step()")
    (shell.folder / "runs").mkdir()
    mine = shell.write("mine", name="runs/recording.json")
    command = ["env", "HF_X=hunter2-a", sys.executable, job, "--api-key", "hunter2-b"]
    live = shell.run(*command, flags=["--save", "runs"])
    job.unlink()
    assert shell.whyidle("explain", "runs", "-o", "report.json").report == live.report
    assert mine.read_text() == "mine"
    with zipfile.ZipFile(next(shell.folder.glob("runs/*.whyidle"))) as archive:
        assert not any(b"hunter2" in archive.read(name) for name in archive.namelist())


def test_paths_need_not_be_utf_8(shell):
    shell.folder /= os.fsdecode(b"caf\xe9")
    (shell.folder / "tmp").mkdir(parents=True)
    shell.env["TMPDIR"] = str(shell.folder / "tmp")
    job = shell.write(BY_HAND, "for _ in range(30): step()")
    outcome = shell.python(job, flags=["--save", "runs", "-o", "a.html", "-o", "a.md"])
    assert outcome.report["throughput"]["steps"] == 30, outcome.stderr
    assert outcome.report["findings"][0]["where"][0]["code"], outcome.stderr
    assert shell.whyidle("explain", "runs", "-o", "report.json").report["devices"][0]["ledger"]
    assert all((shell.folder / name).read_text() for name in ("a.html", "a.md"))


@pytest.mark.slow
def test_a_long_job_hears_its_verdict_while_it_runs(shell):
    loop = """
        import time
        while "slow-input" not in open("stderr").read():
            for _ in DataLoader(range(10), collate_fn=lambda _: time.sleep(0.05)):
                step()
    """
    with open(shell.folder / "stderr", "w") as stderr:
        command = [*WHYIDLE, "run", "--steps", "1200", sys.executable, shell.write(BY_HAND, loop)]
        subprocess.run(command, stderr=stderr, cwd=shell.folder, check=True)
    text = (shell.folder / "stderr").read_text()
    assert text.index("training began") < text.index("verdict so far") < text.index("slow-input")


@pytest.mark.cold
def test_streams_arguments_and_other_sitecustomize_are_left_alone(shell):
    shell.write("print('theirs')", name="sitecustomize.py")
    shell.env["PYTHONPATH"] = str(shell.folder)
    code = "import sys; print(input(), sys.argv[1:]); sys.exit(5)"
    outcome = shell.whyidle("run", "--", sys.executable, "-c", code, "--steps", "-o", input="hello")
    assert outcome.code == 5
    assert outcome.stdout == "theirs\ntheirs\nhello ['--steps', '-o']\n"


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["-I", "-c", "pass"], "hooks never loaded"),
        (["-c", "pass"], "imported a framework"),
        (["-c", "import torch"], "neither updated any weights"),
    ],
)
def test_no_step_is_unknown_with_the_reason(shell, arguments, reason):
    outcome = shell.python(*arguments)
    assert outcome.code == 0 and outcome.report["verdict"] == "unknown"
    assert reason in outcome.report["summary"]
    assert outcome.report["throughput"]["step_ms"] is None


@pytest.mark.parametrize("python", pythons(), ids=lambda path: path.parents[1].name)
def test_the_probe_loads_in_every_python(shell, python):
    probe = Path(whyidle.__file__).parent / "probe"
    code = f"""
import sys
if sys.version_info >= (3, 6):
    import glob
    import _whyidle_probe.probe, _whyidle_probe.adapters.graph_runtime
    for path in glob.glob({str(probe / "**" / "*.py")!r}, recursive=True):
        compile(open(path, encoding="utf-8").read(), path, "exec")
print("ran")
"""
    outcome = shell.run(python, "-c", code)
    assert (outcome.code, outcome.stdout) == (0, "ran\n"), outcome.stderr
    assert "never loaded" not in outcome.stderr and "Error" not in outcome.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run"], "Give the command"),
        (["run", "--", "no-such-program"], "Cannot run 'no-such-program'"),
        (["run", "--", "train.py"], "python train.py"),
        (["run", "-o", "report.xml", "--", "touch", "ran"], "must end in one of .json"),
        (["run", "-o", "nowhere/report.json", "--", "touch", "ran"], "Cannot write"),
        (["run", "--save", "/dev/null/runs", "--", "touch", "ran"], "Cannot save"),
        (["rules", "slow_input"], "Did you mean slow-input?"),
    ],
)
def test_bad_arguments_get_one_line_before_anything_runs(shell, arguments, message):
    outcome = shell.whyidle(*arguments)
    assert outcome.code == 2 and message in outcome.stderr and outcome.stderr.count("\n") == 1
    assert not (shell.folder / "ran").exists()


@pytest.mark.slow
def test_demo(shell):
    outcome = shell.whyidle("demo", "-o", "report.json")
    assert outcome.report["verdict"] == "slow-input"
    assert "crc32" in outcome.stdout


def test_the_manuals_rule_page_is_current(shell):
    page = (Path(__file__).parents[2] / "docs" / "rules.md").read_text()
    assert shell.whyidle("rules", "--markdown").stdout == page, "run: make docs"
    assert shell.whyidle("rules", "padding").stdout.count("Remedy:") == 1
