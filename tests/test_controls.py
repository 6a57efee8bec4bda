"""Advice is in the terms of the job's own flags, variables and trainer."""

import re
import textwrap

import pytest
from planted import BY_HAND

from whyidle.account.places import is_library_loop
from whyidle.model.columns import ABSENT
from whyidle.model.stacks import Frame, Stacks
from whyidle.tune.result import another_batch_size

SLOW = """
    import argparse, time

    class Slow(TensorDataset):
        def __getitem__(self, index):
            time.sleep(0.004)
            return x[0]

    def train(loader):
        for _ in loader:
            step()

    data = Slow(torch.zeros(120))
"""
WAYS = {
    r"num_workers=\d at job.py:\d+\.": "train(DataLoader(data, 4))",
    r"--jobs \d on the command line": """
        parser = argparse.ArgumentParser()
        parser.add_argument("-j", "--jobs", dest="readers", type=int, default=0)
        def build(count):
            return DataLoader(data, 4, num_workers=count)
        options = parser.parse_args()
        train(build(options.readers))
        """,
    r"READERS = \d at job.py": "READERS = 0\ntrain(DataLoader(data, 4, num_workers=READERS))",
}


@pytest.mark.parametrize("advice", WAYS, ids=["argument", "flag", "variable"])
def test_workers_are_named_as_the_script_sets_them(shell, advice):
    outcome = shell.script(BY_HAND, SLOW, WAYS[advice], flags=["--light"])
    assert re.search(advice, outcome.report["findings"][0]["advice"][0]), outcome.stderr


def test_a_fused_optimizer_is_not_advised_to_a_job_that_has_one(shell):
    source = """
        import torch
        model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(40)))
        optimizer = torch.optim.Adam(model.parameters(), fused=True)
        for _ in range(40):
            model(torch.ones(2, 4)).sum().backward()
            optimizer.step()
        """
    finding = shell.script(source).report["findings"][0]
    assert finding["rule"] == "launch-bound" and "fused" not in str(
        finding["advice"] + finding["fixes"]
    )


def test_a_relative_file_is_found_after_the_job_has_changed_folder(shell):
    source = BY_HAND + textwrap.dedent(SLOW) + "train(DataLoader(data, 4))"
    shell.write(source, name="slow.py")
    job = "import os; code = compile(open('slow.py').read(), 'slow.py', 'exec'); os.chdir('/')"
    shell.cold = True
    place = shell.script(job, "exec(code)", flags=["--light"]).report["findings"][0]["where"][0]
    assert (place["file"], place["code"]) == (str(shell.folder / "slow.py"), "time.sleep(0.004)")


@pytest.mark.parametrize(
    ("command", "varied"),
    [
        ("onmt_train -batch_size 4 -steps 4", "onmt_train -batch_size '{batch}' -steps 4"),
        ("python t.py data.batch_size=4", "python t.py 'data.batch_size={batch}'"),
        ("python t.py --batch-size 48 --steps 4", None),
        ("python t.py --batch 4 --eval-batch 4", None),
    ],
)
def test_a_tuning_without_a_gain_points_to_the_jobs_own_batch_size(command, varied):
    step = another_batch_size(command.split(), 4.0)
    if varied:
        assert step == f"whyidle tune --vary batch=4,16 -- {varied}"
    else:
        assert step.startswith("try a setting")


@pytest.mark.parametrize(
    ("model", "backward", "expected"),
    [
        ("main train", "main train accelerator_backward", False),
        (
            "main trainer_fit trainer_closure training_step",
            "main trainer_fit trainer_closure",
            True,
        ),
    ],
)
def test_who_wrote_the_loop(model, backward, expected):
    stacks, training = Stacks(), []
    for line, path in enumerate((model, backward)):
        node = ABSENT
        for function in path.split():
            origin = "library" if function.startswith(("trainer_", "accelerator_")) else "user"
            node = stacks.push(node, Frame(f"{origin}.py", line, function, origin))
        training.append(node)
    assert is_library_loop(stacks, training) == expected
