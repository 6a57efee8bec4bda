"""Checks shared by the planted faults on the CPU and on CUDA."""

from pathlib import Path

import pytest

JOBS = Path(__file__).parent / "jobs"
RECORDINGS = Path(__file__).parent / "recordings"
QUEUE_RUNNERS = JOBS / "queue_runners.py"
FAULTS = sorted((JOBS / "faults").glob("*.py"))
GPU_FAULTS = sorted((JOBS / "gpu_faults").glob("*.py"))
GRAPH_FAULTS = sorted((JOBS / "graph_faults").glob("*.py"))
HEALTHY = sorted((JOBS / "healthy").glob("*.py"))

TINY = """
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.1), nn.Linear(8, 1))
x = torch.randn(16, 8)
"""
WITH_OPTIMIZER = (
    TINY
    + """
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)

def step(batch=x):
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()
"""
)
# Building an optimizer imports torch's compiler, which takes seconds. These need none.
BY_HAND = (
    TINY
    + """
def step():
    model(x).mean().backward()
    with torch.no_grad():
        for weight in model.parameters():
            weight -= 0.01 * weight.grad
"""
)
REPLICAS = """
    import atexit, contextlib, os, sys, torch
    from torch import distributed, nn
    rank = int(not os.fork())
    rank or atexit.register(os.wait)
    meeting = f"file://{os.environ['WHYIDLE_JOURNAL']}/meeting"
    distributed.init_process_group("gloo", meeting, rank=rank, world_size=2)
    torch.manual_seed(0)
    model = nn.Linear(4, 4)
    replica = nn.parallel.DistributedDataParallel(model)
    torch.manual_seed(rank)
"""


def each(paths):
    return pytest.mark.parametrize("job", paths, ids=lambda path: path.stem)


def rule_of(job):
    return job.stem.partition("__")[0].replace("_", "-")


def assert_found(outcome, job):
    assert outcome.code == 0, outcome.stderr
    assert outcome.report["verdict"] == rule_of(job), outcome.stderr
    blamed = [n for n, line in enumerate(job.read_text().splitlines(), 1) if "# blame" in line]
    finding = outcome.report["findings"][0]
    first = finding["where"][0]
    assert first["file"] == str(job) and first["line"] in blamed, outcome.stderr
    assert finding["advice"] and (finding["share"] is None or finding["share"] >= 0.1)
    ledger = outcome.report["devices"][0]["ledger"]
    assert sum(ledger["causes_ms"].values()) == pytest.approx(ledger["span_ms"])
    if step_ms := outcome.report["throughput"]["step_ms"]:  # Sampling from outside sees no steps.
        assert ledger["span_ms"] == pytest.approx(step_ms, rel=0.001)


def assert_not_found(outcome, job):
    assert outcome.code == 0, outcome.stderr
    assert "compute" in outcome.report["devices"][0]["ledger"]["causes_ms"], outcome.stderr
    assert rule_of(job) not in outcome.rules, outcome.stderr
    # Nor may the time turn up under another name. The cured models are small, so launches count.
    large = [each for each in outcome.report["findings"] if (each["share"] or 0) >= 0.5]
    assert {each["rule"] for each in large} <= {"launch-bound", "no-tensor-cores"}, outcome.stderr


def assert_queue_is_judged(outcome, slow):
    assert outcome.stdout == "['loss', 'train'] 60\n", outcome.stderr
    assert outcome.report["throughput"]["steps"] == 60
    assert outcome.per_step("samples_per_s") == pytest.approx(32)
    assert outcome.per_step("tokens_per_s") == pytest.approx(32 * 20, rel=0.05)
    assert ("slow-input" in outcome.rules) == slow, outcome.stderr
    if slow:
        assert "time.sleep" in outcome.report["findings"][0]["where"][0]["code"]
