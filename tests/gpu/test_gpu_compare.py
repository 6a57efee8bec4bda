"""Two jobs that take turns on one GPU."""

import sys

import pytest

pytestmark = pytest.mark.gpu

JOB = """
    import sys, time, torch
    from torch import nn
    model = nn.Sequential(nn.Linear(8, 16), nn.Dropout(0.1), nn.Linear(16, 1)).cuda()
    optimizer, rows = torch.optim.Adam(model.parameters(), fused=FUSED), torch.rand(160, 8).cuda()
    while True:
        for batch in torch.utils.data.DataLoader(rows, 8, shuffle=True):
            time.sleep(0 if FUSED else 0.05)
            optimizer.zero_grad()
            (model(batch)[:, 0] - batch.sum(1)).square().mean().backward()
            optimizer.step()
        model.train(not WRONG)
"""


def compared(shell, budget, *options, wrong=False, opening=""):
    shell.write("FUSED = WRONG = False", opening, JOB, name="old.py")
    shell.write(f"FUSED, WRONG = True, {wrong}", opening, JOB, name="new.py")
    flags = ["--budget", budget, "-o", "report.json", "--against", f"{sys.executable} old.py"]
    done = shell.whyidle("compare", *options, *flags, "--", sys.executable, "new.py")
    assert done.report, done.stderr
    return done


def test_a_late_fault_is_told_from_rounding(shell):
    report = compared(shell, "70s", wrong=True).report
    assert (report["results"], report["first_difference"]["step"]) == ("different", 21), report


@pytest.mark.paced
def test_jobs_that_do_not_fit_together_take_whole_starts(shell):
    most = """
        import torch
        size = int(0.6 * torch.cuda.mem_get_info()[1])
        held = torch.empty(size, dtype=torch.uint8, device="cuda")
    """
    # The simulator's NVML reads a file, of which a sandboxed job would get its own copy.
    done = compared(shell, "90s", "--unprotected", opening=most)
    assert "whole starts" in done.stdout and done.report["speedup"] > 2, done.stdout
