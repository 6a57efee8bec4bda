"""Runs a job as `run --auto` does, with the fixes switched by a list of orders."""

import json
import sys
import tempfile
from pathlib import Path

from msgspec.structs import replace

from whyidle.collect.launcher import prepare_probe
from whyidle.model.plan import Block, Plan
from whyidle.tune.jobs import write_order
from whyidle.tune.policy import Policy

KINDS = ("FixState", "Note")


def ordered(shell, blocks, *command, kept=None, allowed="numerics"):
    """Runs these blocks as --auto would. Gives the output, and why each process gave up."""
    folder, plain = Path(tempfile.mkdtemp(dir=shell.folder)), shell.env
    plan = Plan({}, trial=Block(2, 1), online=Policy(allowed, is_real_run=True).fix_names)
    probe = prepare_probe(folder, None, True, plan)
    ours = {name: probe[name] for name in probe if name.startswith("WHYIDLE_")}
    shell.env = plain | ours | {"PYTHONPATH": f"{folder / 'boot'}:{plain['PYTHONPATH']}"}
    for number, block in enumerate(blocks, 1):
        write_order(folder, number, replace(block, kept=kept or {}))
    outcome, shell.env = shell.execute(sys.executable, *command), plain
    assert outcome.code == 0 and "Traceback" not in outcome.stderr, outcome.stderr
    reasons = {}
    for path in folder.glob("*.jsonl"):
        records = map(json.loads, path.read_text().splitlines())
        said = [each[-1] if each[0] == "Note" else each[3] for each in records if each[0] in KINDS]
        reasons[int(path.name.split("-")[0])] = " ".join(filter(None, said))
    return outcome.stdout, reasons


def results(stdout):
    return {each["case"]: each for each in map(json.loads, stdout.splitlines())}


ON = {"workers": "2"}

EPOCHS = """
    import os, sys, numpy as np, torch
    torch.manual_seed(0)
    sys.built, after_step, after_epoch = 0, lambda: None, lambda: None
    class Rows(torch.utils.data.Dataset):
        level, labels = 1, np.zeros(10**5)
        def __len__(self):
            return 80
        def __getitem__(self, index):
            sys.built += 1
            return torch.full((4,), index / 80 + self.level + self.labels[1001])
    data, options = Rows(), {}
"""

LOOP = """
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    loader = torch.utils.data.DataLoader(data, 2, **options)
    for epoch in range(3):
        for step, batch in enumerate(loader):
            optimizer.zero_grad()
            model(batch).sum().backward()
            optimizer.step()
            after_step()
        after_epoch()
    print(model.weight.tolist())
    print(sys.built)
"""


def both(shell, *sources, blocks=None, **options):
    """The plain result is checked. Gives how many samples the job built itself, and the reasons."""
    job, blocks = shell.write(*sources), blocks or [Block(5, 1, fixes=ON)]
    plain = shell.execute(sys.executable, job).stdout
    stdout, reasons = ordered(shell, blocks, job, kept=blocks[-1].fixes, **options)
    assert stdout.splitlines()[0] == plain.splitlines()[0]
    return int(stdout.splitlines()[1]), " ".join(reasons.values())
