import copy
import dataclasses
import itertools
import threading
from collections import namedtuple

import pytest
import torch
from planted import TINY
from torch import nn

from whyidle.feed import GraphedStep, Prefetch, RunningMeans
from whyidle.probe.fixes.pytorch.nested import tensors_in

Pair = namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Record:
    values: torch.Tensor
    name: str


def test_prefetch_moves_nested_batches():
    batch = {"a": [torch.ones(2), "text"], "b": Pair(torch.ones(1), Record(torch.ones(3), "x"))}
    (moved,) = Prefetch([batch], "meta")
    assert [each.device.type for each in tensors_in(moved)] == ["meta"] * 3
    assert (moved["a"][1], moved["b"].right.name) == ("text", "x")
    assert {each.device.type for each in tensors_in(batch)} == {"cpu"}


def test_prefetch_raises_where_the_batch_would_have_come():
    seen = []
    with pytest.raises(ZeroDivisionError):
        for batch in Prefetch((6 // n for n in (1, 2, 0, 3)), "cpu"):
            seen.append(batch)
    assert seen == [6, 3]


def test_prefetch_stops_on_break_and_reads_only_so_far_ahead():
    source, threads = itertools.count(), threading.active_count()
    for batch in Prefetch(source, "cpu", depth=3):
        if batch == 5:
            break
    assert threading.active_count() == threads
    assert next(source) <= 9


def test_running_means():
    means = RunningMeans()
    for _ in range(1000):
        means.add(loss=torch.tensor(1.0, dtype=torch.bfloat16, requires_grad=True), weight=1)
        means.add(loss=4.0, right=torch.tensor([True, False]), weight=torch.tensor(2))
    assert means.read() == {"loss": 3, "right": 0.5, "weight": 3000}
    assert means.read() == {}


def test_running_means_read_no_value_until_asked():
    means = RunningMeans()
    means.add(loss=torch.ones((), device="meta"), weight=torch.ones((), device="meta"))
    with pytest.raises(NotImplementedError, match="meta"):
        means.read()


class Frozen(GraphedStep):
    """Stands in for CUDA: a replay sees the Python values that held when it was recorded."""

    def __init__(self, model, optimizer):
        super().__init__(self.train, model, optimizer)
        self.scale = 1

    def train(self, x):
        self._optimizer.zero_grad()
        loss = self.scale * self._model(x).square().mean()
        loss.backward()
        self._optimizer.step()
        return loss

    def _is_on_gpu(self, inputs):
        return True

    def _capture(self, graph, step):
        recorded, graph.outputs = self.scale, torch.zeros(())

        def run():
            current, self.scale = self.scale, recorded
            graph.outputs.copy_(step())
            self.scale = current

        graph.run = run


def trained(scales, graphed):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.2), nn.Linear(4, 1))
    step = Frozen(model, torch.optim.SGD(model.parameters(), 0.01, momentum=0.9))
    for number, step.scale in enumerate(scales):
        (step if graphed else step.train)(torch.randn(3 + number % 2, 4))
    return step, copy.deepcopy(model.state_dict())


def test_checking_a_graph_leaves_training_as_it_was():
    (step, state), (_, expected) = trained([1] * 60, True), trained([1] * 60, False)
    assert (step.replays, step.fallbacks) == (55, [])
    torch.testing.assert_close(state, expected, rtol=0, atol=0)


def test_a_graph_that_goes_stale_is_dropped_before_it_does_harm():
    scales = [1 + number / 5 for number in range(12)]
    with pytest.warns(UserWarning, match="other results"):
        step, state = trained(scales, True)
    assert step.replays == 2
    torch.testing.assert_close(state, trained(scales, False)[1], rtol=0, atol=0)


def test_without_a_gpu_the_step_runs_eagerly_and_says_so():
    model = nn.Linear(2, 1)
    step = GraphedStep(model, model, torch.optim.SGD(model.parameters()))
    with pytest.warns(UserWarning, match="not on a CUDA device") as said:
        assert step(torch.ones(2)) == step(torch.ones(2)) == model(torch.ones(2))
    assert len(said) == 1 and said[0].filename == __file__


def test_tune_applies_the_same_budget(shell):
    outcome = shell.applying(
        "max_tokens=64 cuda_graph=true",
        TINY,
        """
        from whyidle.feed import TokenBatchSampler
        lengths = [n % 20 + 1 for n in range(100)]
        pad = lambda rows: nn.utils.rnn.pad_sequence(rows, True)
        loader = DataLoader([torch.ones(n, 8) for n in lengths], 4, True, collate_fn=pad)
        optimizer, shapes = torch.optim.SGD(model.parameters(), 0.01), []
        for batch in loader:
            model(batch).mean().backward()
            optimizer.step()
            shapes.append(tuple(batch.shape[:2]))
        ours = [(len(b), max(lengths[i] for i in b)) for b in TokenBatchSampler(lengths, 64)]
        assert sorted(shapes) == sorted(ours) and len(loader) == len(ours)
        """,
    )
    assert outcome.in_force == {"max_tokens=64"}
    assert "not on a CUDA device" in outcome.report["notes"][1]
