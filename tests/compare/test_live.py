"""Two real jobs that take turns."""

import dataclasses
import os
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import WHYIDLE, kernel_offers

from whyidle.compare.conclusion import is_coarse
from whyidle.compare.results import Agreement

REFUSE = [sys.executable, Path(__file__).parents[1] / "refuse.py", "unshare"]
# It updates by hand, since an optimizer's imports take seconds.
TRAINING = """
    import sys, time, torch
    import pictures
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout(0.1), torch.nn.Linear(4, 1))
    loader = torch.utils.data.DataLoader(pictures.Pictures(), 4, shuffle=True)
    for epoch in range(EPOCHS):
        for x, y in loader:
            model.zero_grad()
            (model(x)[:, 0] - y).square().mean().backward()
            with torch.no_grad():
                for weight in model.parameters():
                    weight -= 0.02 * weight.grad
        open("checkpoint", "w").write("overwritten")
"""
PICTURES = """
import time, torch
VALUES = torch.tensor(eval(open("data.txt").read())).reshape(-1, 4)
class Pictures(dict):
    def __len__(self):
        return len(VALUES)
    def load(self, index):
        time.sleep(0.004)
        return VALUES[index], VALUES[index].sum()
    def __getitem__(self, index):
        return self.load(index)
"""


def cached(key):
    return PICTURES.replace(
        "return self.load(index)",
        f"return self.get({key}) or self.setdefault({key}, self.load(index))",
    )


def git(shell, *arguments):
    who = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    subprocess.run(["git", *who, *arguments], cwd=shell.folder, check=True, capture_output=True)


def all_files(folder):
    paths = (each for each in folder.rglob("*") if each.is_file())
    return {n: (n.read_bytes(), n.stat().st_mtime_ns) for n in paths if n.stem != "report"}


@pytest.fixture
def project(shell):
    """Its package is found by its full path, as an editable install's is."""
    (shell.folder / "src").mkdir()
    shell.env["PYTHONPATH"] += f"{os.pathsep}{shell.folder / 'src'}"
    shell.write("EPOCHS = 10**6", TRAINING, name="train.py")
    shell.write("from gone import *", name="src/pictures.py")
    shell.write(PICTURES, name="src/gone.py")
    shell.write("data.txt", name=".gitignore")
    git(shell, "init")
    git(shell, "add", ".")
    git(shell, "commit", "-m", "Begin")
    git(shell, "rm", "src/gone.py")
    shell.write(repr([n % 7 / 7 for n in range(480)]), name="data.txt")
    shell.write("precious", name="checkpoint")
    return shell


def since(project, *flags, prefix=(), budget="30s"):
    command = ["compare", "--since", "HEAD", "--budget", budget, "-o", "report.json", *flags]
    return project.execute(*prefix, *WHYIDLE, *command, "--", sys.executable, "train.py")


@pytest.mark.parametrize("prefix", [(), pytest.param(REFUSE, marks=pytest.mark.slow)])
def test_a_cache_is_proven_against_a_revision_and_nothing_is_touched(project, prefix):
    if not kernel_offers("landlock" if prefix else "overlay"):
        pytest.skip("this kernel has no such sandbox")
    project.write(cached("index"), name="src/pictures.py")
    before = all_files(project.folder)
    done = since(project, "--fail-slower", "5%", "--fail-different", prefix=prefix, budget="24s")
    report = done.report
    assert (done.code, report["outcome"], report["results"]) == (0, "faster", "identical"), done
    phases = {each["name"]: each["speedup"] for each in report["phases"]}
    assert phases["first epoch"] < 1.5 and phases["later epochs"] == report["speedup"] > 3
    line = report["lines"][0]
    assert (line["code"], Path(line["file"]).name) == ("time.sleep(0.004)", "gone.py")
    assert report["causes"][0]["cause"] == "input" and "an evaluation" in report["not_reached"]
    assert all_files(project.folder) == before


@pytest.mark.slow
def test_a_wrong_cache_is_no_win(project):
    project.write(cached("index % 118"), name="src/pictures.py")
    done = since(project, "--fail-different", "-o", "report.md", budget="70s")
    report, page = done.report, (project.folder / "report.md").read_text()
    assert (done.code, report["outcome"], report["results"]) == (1, "rejected", "different"), done
    assert report["first_difference"]["what"] == "batches" and report["speedup"] > 3
    assert page.startswith("**Different results: the batches differ from step")
    assert str(project.folder) not in page


@pytest.mark.slow
def test_other_draws_are_named_and_learning_is_compared(project):
    project.write(PICTURES, "torch.rand(1)", name="src/pictures.py")
    project.write("EPOCHS = 6", TRAINING, name="train.py")
    git(project, "commit", "-m", "Shorten", "train.py")
    report = since(project, budget="3m").report
    assert report["first_difference"]["what"] in ("order", "draws"), report
    assert report["learning"]["learns_as_well"] and "learns as well" in report["summary"]


@pytest.mark.slow
def test_a_job_that_does_not_repeat_itself_is_told_so(project):
    noisy = PICTURES.replace("index].sum()", "index].sum() + random.SystemRandom().random()")
    project.write("import random", noisy, name="src/pictures.py")
    git(project, "commit", "-am", "Add noise")
    report = since(project, budget="45s").report
    assert report["results"] == "close" and "own spread" in report["summary"], report
    assert any("does not repeat itself" in each for each in report["notes"])


@pytest.mark.slow
def test_a_slower_start_outweighs_quicker_steps_in_a_short_run(project):
    project.write("EPOCHS = 4", TRAINING, name="train.py")
    git(project, "commit", "-m", "Shorten", "train.py")
    project.write(cached("index"), "time.sleep(15)", name="src/pictures.py")
    done = since(project, "--fail-slower", "5%", budget="2m")
    assert done.code == 1 and done.report["summary"].startswith("Slower over the whole run"), done


@pytest.mark.slow
def test_jobs_that_cannot_run_together_take_whole_starts(shell):
    alone = "import socket; held = socket.socket(socket.AF_UNIX); held.bind(f'\\0{sys.argv[1]}')"
    job = shell.write("import sys", alone, "EPOCHS = 10**6", TRAINING)
    shell.write(repr([n % 7 / 7 for n in range(160)]), name="data.txt")
    shell.write("import sys", PICTURES.replace("0.004", "float(sys.argv[2])"), name="pictures.py")
    command = [sys.executable, str(job), shell.folder.name]
    flags = ["--budget", "80s", "-o", "report.json", "--against", " ".join([*command, "0.008"])]
    done = shell.whyidle("compare", *flags, "--", *command, 0.002)
    assert (done.report["outcome"], done.report["results"]) == ("faster", "identical"), done
    assert "whole starts" in done.stdout and done.report["names"] == ["0.008", "0.002"]


KERAS = """
    import keras, numpy as np
    x = np.random.rand(16000, 8).astype("float32")
    layers = [keras.layers.Dense(8), keras.layers.Dropout(0.1), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((8,)), *layers])
    model.compile("adam", "mse", steps_per_execution=1 if OLD else 8)
    model.fit(x, x.sum(1) + WRONG, 16, epochs=10**5, validation_split=0.02, verbose=0)
"""
JAX = """
    import jax, numpy as np, optax
    x, optimizer = np.random.rand(640, 8).astype("float32"), optax.adam(0.01)
    weights = jax.random.normal(jax.random.key(0), (8, 8))
    def step(weights, state, batch):
        error = lambda w: ((batch @ w - 1 - WRONG) ** 2).mean()
        loss, gradient = jax.value_and_grad(error)(weights)
        updates, state = optimizer.update(gradient, state)
        return optax.apply_updates(weights, updates), state, loss
    state, step = optimizer.init(weights), step if OLD else jax.jit(step)
    while True:
        weights, state, loss = step(weights, state, x[np.random.randint(640, size=16)])
"""
RANKS = """
    import time, torch
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
    rank = torch.distributed.get_rank()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    while True:
        time.sleep(0.03 * OLD)
        optimizer.zero_grad()
        (model(torch.rand(4, 8)) - 1 - WRONG * rank).square().mean().backward()
        optimizer.step()
"""
INFERENCE = """
    import torch
    model, rows = torch.nn.Linear(8, 8), torch.rand(6400, 8)
    model = torch.nn.Sequential(model, torch.nn.Dropout(WRONG))
    with torch.no_grad():
        while True:
            for batch in rows.split(4 if OLD else 16):
                model(batch)
"""


@pytest.mark.slow
@pytest.mark.parametrize("wrong", [0, 0.01])
@pytest.mark.parametrize(
    ("source", "backend"),
    [(KERAS, "tensorflow"), (KERAS, "jax"), (JAX, ""), (RANKS, ""), (INFERENCE, "")],
    ids=["keras", "keras-jax", "jax", "torchrun", "inference"],
)
def test_each_kind_of_job(shell, source, backend, wrong):
    shell.env["KERAS_BACKEND"] = backend or "tensorflow"
    shell.write("OLD, WRONG = True, 0", source, name="old.py")
    shell.write(f"OLD, WRONG = False, {wrong}", source, name="new.py")
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2"] * (source is RANKS)
    old = " ".join([sys.executable, *launcher, "old.py"])
    flags = ["--budget", "75s" if launcher else "45s", "-o", "report.json", "--against", old]
    done = shell.whyidle("compare", *flags, "--", sys.executable, *launcher, "new.py")
    assert done.report and "whole starts" not in done.stdout, done.stderr
    assert done.report["results"] in (["different"] if wrong else ["identical", "close"]), (
        done.stdout
    )
    assert wrong or done.report["outcome"] == "faster", done.stdout


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--since", "nowhere", "--", "true"], "git knows no commit 'nowhere'"),
        (["--since=--all", "--", "true"], "git knows no commit"),
        (["--since", "HEAD", "--against", "true", "--", "true"], "--since or --against"),
        (["--since", "HEAD", "--unprotected", "--", "true"], "needs the sandbox"),
        (["--against", "python 'old", "--", "true"], "one quoted command"),
        (["one"], "two saved runs"),
        (["one", "two", "--fail-different"], "hold no results"),
    ],
)
def test_bad_input_gets_one_message(project, arguments, said):
    done = project.whyidle("compare", *arguments)
    assert done.code == 2 and said in done.stderr and done.stderr.count("\n") == 1


def test_a_folder_outside_git_is_pointed_to_against(shell):
    done = shell.whyidle("compare", "--since", "HEAD", "--", "true")
    assert done.code == 2 and "--against" in done.stderr


def test_a_side_that_crashes_is_named(project):
    done = project.whyidle(
        "compare", "--since", "HEAD", "--", "sh", "-c", "cat src/gone.py && exit 3"
    )
    last = done.stderr.splitlines()[-1]
    assert done.code == 2 and "since HEAD (" in last and "exit code 3" in last


def test_agreement_within_16_bits_is_unconfirmed_until_it_is_rechecked():
    coarse = Agreement("close", 20, has_low_precision=True)
    assert is_coarse(coarse) and not is_coarse(dataclasses.replace(coarse, full_precision_steps=9))
    assert not is_coarse(dataclasses.replace(coarse, results="identical"))


MIXED = """
    import torch
    model, rows = torch.nn.Linear(8, 8), torch.rand(64, 8, dtype=torch.bfloat16)
    model.bfloat16()
    while True:
        model.zero_grad()
        with torch.autocast("cpu"):
            result = model(rows) if OLD else rows @ model.weight.T + model.bias
        (result.float() - 1 - WRONG).square().mean().backward()
        with torch.no_grad():
            for weight in model.parameters():
                weight -= 1e-4 * weight.grad
"""


@pytest.mark.parametrize("wrong", [0.001, pytest.param(0, marks=pytest.mark.slow)])
@pytest.mark.long
def test_16_bits_hide_no_small_fault(shell, wrong):
    shell.write("OLD, WRONG = True, 0", MIXED, name="old.py")
    shell.write(f"OLD, WRONG = False, {wrong}", MIXED, name="new.py")
    flags = ["--budget", "30s", "-o", "report.json", "--against", f"{sys.executable} old.py"]
    done = shell.whyidle("compare", *flags, "--", sys.executable, "new.py")
    assert done.report["results"] == ("different" if wrong else "close"), done
    assert "in 32 bits" in done.stderr and ("held off" in done.stdout) != bool(wrong), done
