"""CUDA fixes that go on and off inside one job."""

import sys

import pytest
from tune.test_switching import change, proven

from whyidle.model.plan import Block

pytestmark = pytest.mark.gpu

RECURRENT = """
    import torch
    from torch import nn
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell, self.out = nn.GRUCell(8, 16), nn.Linear(16, 1)
        def forward(self, x):
            state = None
            for column in x.unbind(1):
                state = self.cell(column, state)
            return self.out(state)
    model, rows = Model().cuda(), torch.randn(4096, LENGTH, 8)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    while True:
        for batch in torch.utils.data.DataLoader(rows, 8, shuffle=True):
            optimizer.zero_grad()
            (model(batch.cuda()) - 1).square().mean().backward()
            optimizer.step()
            if LENGTH < 8:
                torch.cuda.empty_cache()
"""


@pytest.mark.parametrize(
    "fixes",
    [
        "cuda_graph=true autocast=bf16 autocast=fp16 cuda_graph=true,autocast=bf16",
        "pin_memory=true empty_cache=rare fused_optimizer=true tf32=true batch_size=16",
        pytest.param("cudnn_benchmark=true", marks=pytest.mark.needs("cuDNN")),
        pytest.param("compile=true compile=cuda-graphs", marks=pytest.mark.needs("Triton")),
    ],
)
def test_no_switch_leaks_device_memory_or_changes_what_is_learnt(evaluation, fixes):
    tried = evaluation("LENGTH = 3", RECURRENT)
    runner, plain = tried.tally.runner, tried.examined.baseline.setup

    def cycle(setup):
        on = runner.run(setup, Block(2, 3))
        assert not on.obstacles
        return runner.run(plain, Block(1, 1)).result.allocated_bytes

    def released():
        return runner.run(plain, Block(1, 1, begins_comparison=True)).result.allocated_bytes

    for text in fixes.split():
        fix = change(text.replace(",", " "))
        cycle(plain.plus(fix))  # A library may keep a workspace for each stream that it has met.
        before = released()
        held = [cycle(plain.plus(fix)) for _ in range(5)]
        assert len(set(held[2:])) == 1 and released() == before, (text, before, held)
        if "batch_size" not in text:
            entry = tried.screen(fix)
            assert tried.check(entry), entry.trial.reason
            assert entry.trial.risk == ("exact" if "pin" in text or "rare" in text else "numerics")
    assert runner.starts == 1


@pytest.mark.paced
def test_a_quicker_host_gains_nothing_while_it_runs_ahead_of_the_device(evaluation):
    job = """
        import gc, time, torch
        model = torch.nn.Sequential(*(torch.nn.Linear(8192, 8192) for _ in range(2))).cuda()
        optimizer, x = torch.optim.SGD(model.parameters(), 0.01), torch.randn(4096, 8192).cuda()
        ends = [torch.cuda.Event() for _ in range(2)]
        while True:
            time.sleep(0.06 * (torch.get_num_threads() == 1))
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
            ends[0].record()
            ends.reverse()
            ends[0].synchronize()  # For the step before this one.
    """
    tried = evaluation(job)
    assert tried.examined.diagnosis.step_s > 0.1
    trial = proven(tried, "threads=2")
    assert trial.outcome == "no-difference" and trial.speedup == pytest.approx(1, abs=0.05)


@pytest.mark.paced
def test_a_launch_bound_recurrent_model_is_given_a_graph_first(shell):
    job = shell.write("LENGTH = 30", RECURRENT)
    flags = ["--allow", "numerics", "--budget", "100s", "-o", "report.json"]
    outcome = shell.whyidle("tune", *flags, "--", sys.executable, job)
    first = outcome.report["trials"][0]
    assert (first["fixes"], first["outcome"]) == (["cuda_graph=true"], "faster"), outcome.stderr
    assert "cuda_graph=true" in outcome.report["best"]["fixes"]


def test_a_recipe_branches_from_a_later_point_on_the_device(evaluation):
    job = RECURRENT.replace("model(batch.cuda()) - 1", "model(batch.cuda()) - 5")
    tried = evaluation("LENGTH = 2", job.replace("(), 0.01)", "(), 0.001, fused=True)"))
    runner, plain = tried.tally.runner, tried.examined.baseline.setup
    held, losses = Block(1, 4, checks=True, replay="held", held_examples=32), []
    for text in ("batch_size=32", "batch_size=32 lr_scale=4", "batch_size=32"):
        branch = Block(
            3, 8, checks=True, replay="train", held_examples=32, moves_snapshot=not losses
        )
        assert not runner.go_on(plain.plus(change(text)), branch).obstacles
        losses.append(runner.go_on(plain, held).losses.mean())
    assert losses[0] == pytest.approx(losses[2], rel=1e-3) and losses[1] < 0.95 * losses[0]
