import copy
import sys
import warnings

import pytest
import torch
from torch import nn

from whyidle.feed import GraphedStep, Prefetch, RunningMeans

pytestmark = pytest.mark.gpu

RECURRENT = """
import torch
from torch import nn

class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.cell = nn.LSTM(32, 32, batch_first=True), nn.GRUCell(32, 32)
        self.drop = nn.Dropout(0.1)

    def forward(self, x):
        state = None
        for each in self.drop(self.lstm(x)[0]).unbind(1):
            state = self.cell(each, state)
        return (state - x[:, -1].tanh()).square().mean()

torch.manual_seed(0)
model = Recurrent().cuda()
optimizer = torch.optim.Adam(model.parameters(), 0.01)
batches = [torch.randn(16, 10 + 5 * (n % 2), 32).cuda() for n in range(60)]

def step(x):
    optimizer.zero_grad()
    loss = model(x)
    loss.backward()
    optimizer.step()
    return loss
"""


def train(wrap):
    job = {}
    exec(RECURRENT, job)
    step = wrap(job)
    schedule = torch.optim.lr_scheduler.ExponentialLR(job["optimizer"], 0.95)
    losses = []
    for batch in job["batches"]:
        losses.append(step(batch).item())
        schedule.step()
    return step, losses, copy.deepcopy(job["model"].state_dict())


def test_replays_train_as_eager_steps_do_under_a_schedule():
    _, expected, weights = train(lambda job: job["step"])
    step, losses, ours = train(lambda job: GraphedStep(job["step"], job["model"], job["optimizer"]))
    assert (step.replays, step.fallbacks) == (55, [])
    assert losses == pytest.approx(expected, rel=0.01)
    torch.testing.assert_close(ours, weights, atol=0.01, rtol=0)


def test_a_step_that_waits_for_the_gpu_falls_back():
    def wrap(job):
        return GraphedStep(
            lambda x: job["step"](x * x.std().item()), job["model"], job["optimizer"]
        )

    with pytest.warns(UserWarning, match=r"wait for the GPU, at .*test_gpu_feed\.py"):
        step, losses, _ = train(wrap)
    assert step.replays == 0 and losses[-1] < losses[0]


@pytest.mark.parametrize(
    ("factor", "reason"),
    [
        (lambda calls: 1 + len(calls) / 10, "other results"),
        (lambda calls: torch.cuda.synchronize() or 1, "recording it failed"),
    ],
)
def test_a_step_that_no_graph_can_stand_for_goes_on_eagerly(factor, reason):
    calls = []

    def wrap(job):
        job["step"](job["batches"][0])  # As after a resume, Adam counts its steps on the host.

        def step(x):
            calls.append(x)
            return job["step"](x * factor(calls))

        return GraphedStep(step, job["model"], job["optimizer"])

    with pytest.warns(UserWarning, match=reason):
        step, losses, _ = train(wrap)
    assert step.replays <= 2 and len(calls) >= len(losses) - step.replays


def test_prefetch_and_means_never_wait():
    batches = [{"x": torch.full((2**20,), float(n))} for n in range(50)]
    means, slow = RunningMeans(), nn.Linear(4096, 4096).cuda()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.cuda.set_sync_debug_mode("error")
    try:
        for batch in Prefetch(batches):
            slow(slow.weight)
            means.add(x=batch["x"])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert means.read() == {"x": 24.5, "weight": 50}


def test_replays_are_counted_as_steps(shell):
    outcome = shell.script(
        RECURRENT,
        """
        from whyidle.feed import GraphedStep
        graphed = GraphedStep(step, model, optimizer)
        for batch in 10 * batches[::2]:
            graphed(batch)
        """,
    )
    # Its recording and its four checks take steps too, which it undoes.
    assert 300 <= outcome.report["throughput"]["steps"] <= 313
    assert outcome.per_step("samples_per_s") == pytest.approx(16, rel=0.05)
    assert "launch-bound" not in outcome.rules, outcome.stderr


LOOP = "for batch in batches:\n    loss = step(batch)\nprint(loss.item())"


@pytest.mark.paced
def test_a_small_recurrent_model_is_offered_a_graph(shell):
    outcome = shell.script(RECURRENT, LOOP)
    assert outcome.report["findings"][0]["fixes"][0] == "cuda_graph=true", outcome.stderr


def test_a_graph_from_outside_keeps_the_losses(shell):
    applied = shell.applying("cuda_graph=true", RECURRENT, LOOP)
    plain = shell.execute(sys.executable, "job.py")
    assert applied.in_force == {"cuda_graph=true"}, applied.report["notes"]
    assert float(applied.stdout) == pytest.approx(float(plain.stdout), rel=0.02)


@pytest.mark.needs("two GPUs")
def test_the_library_on_a_gpu_that_is_not_the_current_one():
    def train(wrap):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.1)).to("cuda:1")
        optimizer, means = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), RunningMeans()

        def step(x):
            optimizer.zero_grad()
            (loss := model(x).square().mean()).backward()
            optimizer.step()
            return loss

        step = wrap(step, model, optimizer)
        for batch in Prefetch(list(torch.randn(12, 4, 8)), "cuda:1"):
            means.add(loss=step(batch))
        return step, means.read()["loss"]

    graphed, loss = train(GraphedStep)
    assert (graphed.replays, graphed.fallbacks, torch.cuda.current_device()) == (9, [], 0)
    assert loss == pytest.approx(train(lambda step, *_: step)[1])


def test_a_step_of_several_ranks_runs_eagerly(shell):
    job = """
        from whyidle.feed import GraphedStep
        torch.distributed.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(model)
        graphed = GraphedStep(step, model, optimizer)
        for batch in batches[:6]:
            graphed(batch)
        assert not graphed.replays and "ranks" in graphed.fallbacks[0]
    """
    ranks = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    outcome = shell.execute(sys.executable, *ranks, shell.write(RECURRENT, job))
    assert outcome.code == 0, outcome.stderr
