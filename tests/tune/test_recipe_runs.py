"""A whole tuning of a batch size, whose advice is then followed to the end of the run."""

import subprocess
import sys

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.cold]

JOB = """
    import os, time, torch
    from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

    UPDATES = 640
    torch.manual_seed(0)
    rows = torch.randn(8000, 4)
    data = TensorDataset(rows, 3 * rows.sum(1) + torch.randn(8000))
    model = trained = torch.nn.Linear(4, 1)
    sampler = None
    if "RANK" in os.environ:
        torch.distributed.init_process_group("gloo")
        trained = torch.nn.parallel.DistributedDataParallel(model)
        sampler = DistributedSampler(data)
    loader = DataLoader(data, batch_size=4, shuffle=sampler is None, sampler=sampler)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.004)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: min((n + 1) / 80, 1))
    for step, (x, y) in zip(range(UPDATES), loader):
        time.sleep(0.003)
        optimizer.zero_grad()
        (trained(x)[:, 0] - y).square().mean().backward()
        optimizer.step()
        scheduler.step()
    if os.environ.get("RANK", "0") == "0":
        print(step + 1, (model(rows)[:, 0] - data.tensors[1]).square().mean().item())
"""
TRY = ["--try", "batch_size=16", "--save", "tuned", "-o", "fix.diff"]
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]


def assert_followed(shell, report, command, applied):
    """`applied` is what the job printed under --apply."""
    assert report["best"]["fixes"] == ["batch_size=16", "lr_scale=4"], report["trials"]
    assert report["run_length"] == {"counted_in": "updates", "steps": 640}
    assert "sooner, with the same loss after the first 8" in report["summary"]
    plain_steps, plain_loss = map(float, shell.execute(*command).stdout.split())
    subprocess.run(report["next"].split(), cwd=shell.folder, check=True)
    patched = (shell.folder / "job.py").read_text()
    assert all(each in patched for each in ("= 160", "size=16", "lr=0.016", "+ 1) / 20, 1)"))
    steps, loss = map(float, applied.split())
    assert shell.execute(*command).stdout == applied
    assert (plain_steps, steps) == (640, 160) and loss < plain_loss


@pytest.mark.parametrize("launcher", [[], TORCHRUN], ids=["alone", "ranks"])
def test_a_run_that_counts_updates_gets_shorter_and_keeps_its_loss(shell, launcher):
    command = [sys.executable, *launcher, shell.write(JOB).name]
    outcome = shell.whyidle("tune", "-o", "report.json", *TRY, "--", *command)
    assert outcome.code == 0, outcome.stderr
    applied = shell.run(*command, flags=["--light", "--apply", "tuned"])
    assert_followed(shell, outcome.report, command, applied.stdout)


@pytest.mark.parametrize(
    ("varied", "is_whole"),
    [
        ("size=4,16", True),
        ("size:steps:rate=4:640:0.004,16:160:0.016", True),
        ("size:rate=4:0.004,16:0.016", False),
    ],
)
def test_vary_completes_a_recipe_or_takes_the_users_own(shell, varied, is_whole):
    source = JOB.replace("import os,", "import sys, os,").replace("size=4", "size=int(sys.argv[1])")
    arguments = ["{size}"]
    for name, old, new in (("rate", "0.004", "float"), ("steps", "640", "int")):
        if name in varied:
            source = source.replace(old, f"{new}(sys.argv[{len(arguments) + 1}])")
            arguments.append(f"{{{name}}}")
    job = [sys.executable, shell.write(source.replace("/ 80", "/ UPDATES * 8")).name, *arguments]
    report = shell.whyidle("tune", "-o", "report.json", "--vary", varied, "--", *job).report
    (trial,) = report["trials"]
    assert ("lr_scale=4" in trial["fixes"]) == (":" not in varied) and report["patch"] is None
    assert report["best"] == (trial if is_whole else None) and trial["speedup"] > 2
