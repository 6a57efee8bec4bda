"""Advice is in the terms of the job's own flags, variables and trainer."""

import re
import textwrap
from types import SimpleNamespace

import pytest
from planted import BY_HAND

from whyidle.account.places import is_library_loop
from whyidle.model.columns import ABSENT
from whyidle.model.recording import Settings
from whyidle.model.stacks import Frame, Stacks
from whyidle.readers.controls import controls_of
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


@pytest.mark.parametrize(
    ("options", "optimizer", "is_ignored"),
    [
        ('eval_strategy="steps"', "AdamW", False),
        ('eval_strategy="epoch"', "SGD", True),
        ("**options", "AdamW", True),
    ],
)
def test_the_trainers_options_are_advised_only_as_they_apply(
    tmp_path, options, optimizer, is_ignored
):
    (script := tmp_path / "train.py").write_text(f"TrainingArguments('out', {options})\n")
    stacks = Stacks()
    loop = Frame("/site-packages/transformers/trainer.py", 1, "train", "library")
    stack = stacks.add([Frame(str(script), 1, "<module>", "user"), loop])
    run = SimpleNamespace(training_stacks=[stack], loaders=[], validation_loader=None)
    run.settings = Settings(optimizer=optimizer)
    controls = controls_of(run, stacks, {})
    assert ('eval_strategy="steps"' in controls["evaluation"].caveat) == is_ignored
    assert ("fused_optimizer" in controls) == (optimizer == "AdamW")


def test_torchdatas_loader_is_timed_and_its_workers_are_sampled(shell):
    job = """
        from torchdata.stateful_dataloader import StatefulDataLoader
        train(StatefulDataLoader(data, 4, num_workers=1))
    """
    finding = shell.script(BY_HAND, SLOW, job, flags=["--light"]).report["findings"][0]
    assert (finding["rule"], finding["evidence"]["workers"]) == ("slow-input", 1)
    assert finding["where"][0]["code"] == "time.sleep(0.004)"


def test_workers_that_would_run_the_script_again_are_advised_with_the_cure(shell):
    job = "torch.multiprocessing.set_start_method('forkserver')\ntrain(DataLoader(data, 4))"
    advice = shell.script(BY_HAND, SLOW, job, flags=["--light"]).report["findings"][0]["advice"]
    assert 'set_start_method("fork", force=True)' in advice[0]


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
