"""Whole tunings, as a user runs them. The planted gains are several times any noise."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import WHYIDLE, kernel_offers, running_commands

from whyidle.fixes import setup as setups

REFUSE = [sys.executable, Path(__file__).parents[1] / "refuse.py"]
TUNE = [*WHYIDLE, "tune", "-o", "report.json", "--save", "tuned"]

JOB = """
    import itertools, os, shutil, sys, time, torch
    from pathlib import Path
    from torch.utils.data import DataLoader

    size, fetch_s, step_s = int(sys.argv[1]), float(sys.argv[2]), float(sys.argv[3])
    shutil.rmtree(Path(__file__).resolve().parent / "out")
    os.makedirs("out")
    rows = torch.randn(40000, 4)

    def collate(batch):
        time.sleep(fetch_s)
        return torch.stack(batch)

    loader = DataLoader(rows, batch_size=size, collate_fn=collate)
    weight = torch.zeros(4, requires_grad=True)
    torch.empty(2**50 * (size > 100))
    for step, batch in enumerate(loader):
        (batch @ weight - 5).square().mean().backward()
        weight.data -= 1e-3 * weight.grad
        weight.grad = None
        time.sleep(step_s)
        if step < 2:
            torch.save(weight, "best.pt")
"""


@pytest.fixture
def project(shell):
    shell.write(JOB)
    (shell.folder / "out").mkdir()
    precious = [shell.write("best so far", name="best.pt"), shell.write("log", name="out/log.txt")]
    yield shell
    assert [file.read_text() for file in precious] == ["best so far", "log"]


@pytest.mark.skipif(not kernel_offers("landlock"), reason="this kernel has no Landlock")
@pytest.mark.long
def test_a_default_tuning_proves_a_gain_and_changes_no_file_even_without_namespaces(project):
    # With batches of its own, the job has no batch size to guess at for minutes.
    source = JOB.replace(
        "batch_size=size", "batch_sampler=torch.arange(40000).view(-1, 4).tolist()"
    )
    job, _ = ["--", sys.executable, "job.py", 4, 0.036, 0.012], project.write(source)
    outcome = project.execute(*REFUSE, "unshare", *TUNE, *job)
    assert outcome.code == 0, outcome.stderr
    report, best = outcome.report, outcome.report["best"]
    assert report["verdict"] == "slow-input" and "(landlock)" in report["protection"]
    assert best["outcome"] == "faster" and best["risk"] == "exact"
    assert 1 < best["interval"][0] <= best["speedup"] <= best["interval"][1]
    assert best["speedup"] > 2 and best == report["best_by_risk"]["exact"] in report["trials"]
    assert report["confirmed"] and report["starts"] == 2
    (edit,) = report["edits"]
    assert (edit["file"], edit["line"]) == (str(project.folder / "job.py"), 15)
    assert edit["after"].endswith(f"collate_fn=collate, num_{best['fixes'][0]})")

    copy = project.folder / "copy"
    (copy / "out").mkdir(parents=True)
    project.write("# An edit above the loader.", source, name="copy/job.py")
    project.folder = copy
    applied = project.run(*job[1:], flags=["--steps", 40, "--apply", "../tuned/whyidle.toml"])
    assert f"In force: {best['fixes'][0]}." in applied.report["notes"]


@pytest.mark.slow
def test_vary_draws_the_curve_and_survives_a_lack_of_memory(project):
    job = ["--", sys.executable, "job.py", "{size}", 0, 0.04]
    outcome = project.execute(*TUNE, "--budget", "150s", "--vary", "size=4,32,512", *job)
    assert outcome.code == 0, outcome.stderr
    good, too_large = outcome.report["trials"]
    assert (good["fixes"], good["outcome"], good["risk"]) == (["size=32"], "faster", "optimisation")
    assert good["speedup"] > 4
    assert (too_large["outcome"], too_large["reason"]) == ("failed", "out of memory")
    curve = outcome.report["batch_curve"]
    assert [point["batch_size"] for point in curve["points"]] == [4, 32, None]
    assert curve["recommended"] == "size=32"
    assert all(point["loss"] and point["peak_memory_bytes"] for point in curve["points"][:2])
    assert "cannot be read back" in outcome.stdout and "was not seen" in outcome.stdout


@pytest.mark.long
def test_ctrl_c_keeps_the_trials_and_an_earlier_result_and_leaves_no_process(project):
    (project.folder / "tuned").mkdir()
    earlier = setups.encode(setups.Setup({"workers": "2"}))
    (project.folder / "tuned/whyidle.toml").write_bytes(earlier)
    project.write("{}", name="tuned/tuning.json")
    job = [sys.executable, "job.py", "4", "0", "0.02", "marker-of-this-test"]
    command = [*TUNE, "--try", "gc=freeze", "--try", "threads=2", "--", *job]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    # A shell starts its background jobs, and so perhaps these tests, with SIGINT ignored.
    pipes["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, cwd=project.folder, env=project.env, **pipes) as tuning:
        next(line for line in tuning.stderr if "gc=freeze: " in line)
        tuning.send_signal(signal.SIGINT)
        shown, _ = tuning.communicate(timeout=60)
    assert tuning.returncode == 0 and "No fix was proven" in shown
    saved = json.loads((project.folder / "tuned/tuning.json").read_text())
    assert [trial["fixes"] for trial in saved["trials"]] == [["gc=freeze"]]
    assert saved["best"] is None and "of 1 tried" in shown and "interrupted while" in shown
    assert (project.folder / "tuned/whyidle.toml").read_bytes() == earlier
    (kept,) = project.folder.glob("tuned/earlier-*")
    assert {each.read_bytes() for each in kept.iterdir()} == {earlier, b"{}"}
    assert not [each for each in running_commands() if job[-1] in each]


def test_with_no_protection_it_names_the_flag(project):
    outcome = project.execute(*REFUSE, "unshare,landlock", *TUNE, "--", sys.executable, "job.py")
    assert outcome.code == 2 and "--unprotected" in outcome.stderr
    assert outcome.stderr.count("\n") == 1


def test_a_command_that_fails_by_itself_shows_its_last_output(shell):
    job = shell.write("print('loading \\x1b[2J')\nraise SystemExit('no such dataset')")
    outcome = shell.execute(*TUNE, "--", sys.executable, job)
    assert outcome.code == 2 and "exit code 1" in outcome.stderr
    assert "| no such dataset" in outcome.stderr and "\x1b" not in outcome.stderr


@pytest.mark.parametrize(
    ("job", "words"),
    [
        (
            "import os; os.execlp('touch', 'touch', '/usr/whyidle-test')",
            ["protection probably refused a write", "--unprotected"],
        ),
        (
            "import resource, sys; resource.setrlimit(1, (999, 999)); open(sys.argv[1], 'a')",
            ["protection failed at", "File too large"],
        ),
    ],
    ids=["write", "no room"],
)
def test_a_failure_that_the_protection_causes_is_not_blamed_on_the_job(
    shell, tmp_path_factory, job, words
):
    large = tmp_path_factory.mktemp("outside") / "large"
    large.write_bytes(bytes(9999))
    only_python_diverts = [*REFUSE, "unshare"] * kernel_offers("landlock")
    outcome = shell.execute(*only_python_diverts, *TUNE, "--", sys.executable, "-c", job, large)
    said = outcome.stderr.splitlines()[-1]
    assert outcome.code == 2 and all(each in said for each in words), outcome.stderr
    assert "even with no fix" not in said


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "Give the command"),
        (["--", "no-such-program"], "Cannot run 'no-such-program'"),
        (["--", "true"], "hooks never loaded"),
        (["--budget", "soon", "--", "true"], "'soon'"),
        (["--budget", "1s", "--", "sleep", "30"], "--budget"),
        (["--vary", "b=1,2", "--", "true"], "{b}"),
        (["--vary", "b:r=1:2,3", "--", "true", "{b}", "{r}"], "a value for each name"),
        (["--try", "lr_scale=0", "--", "true"], "above 0"),
        (["--vary", "b=1", "--", "true", "{b}"], "two or more"),
        (["--allow-host", "*.example.com", "--", "true"], "--allow-host"),
        (["--try", "warp=9", "--", "true"], "'warp'"),
        (["--try", "batch_size=8", "--allow", "exact", "--", "true"], "--allow"),
    ],
)
def test_bad_input(shell, arguments, words):
    outcome = shell.execute(*TUNE, *arguments)
    assert outcome.code == 2 and words in outcome.stderr.splitlines()[-1]


def test_a_file_of_the_users_own_is_not_overwritten(shell):
    own = shell.write("fixes = []", name="whyidle.toml")
    outcome = shell.whyidle("tune", "--save", ".", "--", "true")
    assert outcome.code == 2 and own.read_text() == "fixes = []"
