"""What the checks make of a fix: its class, or the reason to reject it."""

import psutil
import pytest
from conftest import running_commands
from planted import REPLICAS

from whyidle.model.plan import Setup
from whyidle.tune import runner as runners

START = """
import itertools, os, random, sys, time, torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info
rows, options, rate, flag = torch.randn(64, 4), {}, 0.05, sys.argv[1]
before_epoch = before_step = lambda n: None

class Rows(Dataset):
    def __len__(self):
        return 64

    def __getitem__(self, index):
        return rows[index]
"""
LOOP = """
data = Data()
loader = DataLoader(data, batch_size=options.pop("batch_size", 4), **options)
weight, step = torch.full((4,), 3.0, requires_grad=True), 0
for epoch in itertools.count():
    before_epoch(epoch)
    for batch in loader:
        before_step(step := step + 1)
        (batch @ weight).square().mean().backward()
        weight.detach().sub_(rate * weight.grad)
        weight.grad = None
"""


@pytest.fixture
def screen(evaluation):
    def screen(source, *changes, allowed="optimisation", loop=LOOP):
        tried = evaluation(START, source, loop, allowed=allowed)
        entries = [tried.screen(change) for change in changes]
        for entry in entries:
            tried.check(entry)
        return [entry.trial for entry in entries]

    return screen


WORKERS = Setup({"workers": "2"})
REJECTED = {
    "duplicates": """
        class Data(IterableDataset):
            def __iter__(self):
                return (row + torch.rand(4) for row in rows)
    """,
    "duplicates it": """
        class Data(IterableDataset):
            def __iter__(self):
                print(get_worker_info() and get_worker_info().id)
                return iter(rows)
    """,
    "share one open file": """
        open("rows", "wb").write(bytes(range(256)))
        class Data(Rows):
            file = open("rows", "rb", buffering=0)
            def __getitem__(self, index):
                self.file.seek(4 * index)
                return torch.tensor(list(self.file.read(4).ljust(4))) / 256
    """,
    "repeats its draws": """
        class Data(Rows):
            def __init__(self):
                self.rng = random.Random()
            def __getitem__(self, index):
                return rows[index] * self.rng.random()
    """,
    "differ from those read without": """
        class Data(Rows):
            def __getitem__(self, index):
                return rows[index] * (get_worker_info() is None)
    """,
    "keeps its own place": """
        class Data(Rows):
            cursor = itertools.cycle(rows)
            def __getitem__(self, index):
                return next(self.cursor)
    """,
}


@pytest.mark.parametrize("reason", REJECTED)
@pytest.mark.long
def test_workers_that_spoil_the_data_are_rejected(screen, reason):
    (trial,) = screen(REJECTED[reason], WORKERS)
    assert trial.outcome == "rejected" and reason in trial.reason and trial.speedup is None


ACCEPTED = {
    "plain": ("exact", "Data, options = Rows, {'shuffle': True}"),
    "augmented": (
        "numerics",
        """
        class Data(Rows):
            def __getitem__(self, index):
                return rows[index] * random.uniform(0.9, 1.1)
        """,
    ),
    "sharded stream": (
        "numerics",
        """
        class Data(IterableDataset):
            def __iter__(self):
                info = get_worker_info()
                return iter(rows[info.id :: info.num_workers] if info else rows)
        """,
    ),
}


@pytest.mark.parametrize("dataset", ACCEPTED)
@pytest.mark.long
def test_the_class_of_workers_is_measured(screen, dataset):
    risk, source = ACCEPTED[dataset]
    (trial,) = screen(source, WORKERS)
    assert (trial.risk, trial.reason) == (risk, "screened only")


def test_a_measured_class_above_allow_is_rejected(screen):
    (trial,) = screen(ACCEPTED["augmented"][1], WORKERS, allowed="exact")
    assert trial.outcome == "rejected" and "--allow" in trial.reason


def test_workers_that_would_freeze_a_curriculum_are_rejected(screen):
    source = """
        class Data(Rows):
            difficulty = 1
            def __len__(self):
                return 10**6
            def __getitem__(self, index):
                return rows[index % 64] * min(self.difficulty, 1)
        before_step = lambda step: step % 50 or setattr(data, "difficulty", step)
    """
    (trial,) = screen(source, WORKERS)
    assert trial.outcome == "rejected" and "the loop changes the dataset" in trial.reason


def test_nothing_is_exact_until_batches_or_losses_show_it(evaluation):
    source = """
        class Opaque:
            __slots__ = ("rows",)
            def __matmul__(self, weight):
                return self.rows @ weight + random.SystemRandom().random()
        def collate(samples):
            batch = Opaque()
            batch.rows = torch.stack(samples)
            return batch
        Data, options = Rows, {"collate_fn": collate}
    """
    tried = evaluation(START, source, LOOP)
    entry = tried.screen(WORKERS)
    assert entry.trial.risk == "numerics"
    assert tried.check(entry) and entry.trial.risk == "numerics"


def test_lasting_workers_that_would_miss_a_change_and_a_fix_without_effect(screen):
    source = """
        Data, options = Rows, {"num_workers": 1}
        before_epoch = lambda epoch: setattr(data, "epoch", epoch)
    """
    lasting, same = screen(source, Setup({"persistent_workers": "true"}), Setup({"workers": "1"}))
    assert lasting.outcome == same.outcome == "rejected"
    assert "changes the dataset" in lasting.reason and "no effect" in same.reason


@pytest.mark.long
def test_a_change_that_harms_learning_is_rejected(screen):
    source = """
        Data, rate = Rows, {"plain": 0.05, "frozen": 0, "slow": 1e-4, "wild": 1e9}[flag]
    """
    trials = screen(source, *(Setup(flags={"flag": each}) for each in ("frozen", "slow", "wild")))
    assert [trial.outcome for trial in trials] == ["rejected"] * 3
    for trial, words in zip(trials, ("weights", "learns less", "finite"), strict=True):
        assert words in trial.reason


def test_a_trial_whose_replicas_drift_apart_is_rejected(screen):
    loop = """
        while True:
            model.zero_grad()
            replica(torch.randn(2, 4)).sum().backward()
            for weight in model.parameters():
                weight.data -= 0.1 * weight.grad * (1 + rank * (flag == "apart"))
    """
    same, apart = screen(
        REPLICAS, *(Setup(flags={"flag": f}) for f in ("same", "apart")), loop=loop
    )
    assert same.outcome != "rejected", same.reason
    assert apart.outcome == "rejected" and "drift apart" in apart.reason


@pytest.mark.cold
@pytest.mark.slow
def test_a_hang_a_crash_and_a_lack_of_memory_are_recorded(screen, monkeypatch):
    monkeypatch.setattr(runners, "PATIENCE", 2)
    monkeypatch.setattr(runners, "LEAST_PATIENCE_S", 1)
    source = """
        Data, options = Rows, {"num_workers": 1}
        def before_step(step):
            if step == 9:
                time.sleep(1000 * (flag == "hang"))
                torch.empty(2**50 * (flag == "large"))
                assert flag != "crash", "boom"
    """
    others = set(psutil.Process().children(recursive=True))
    trials = screen(source, *(Setup(flags={"flag": each}) for each in ("hang", "crash", "large")))
    assert [trial.outcome for trial in trials] == ["failed"] * 3
    for trial, words in zip(trials, ("hung", "boom", "out of memory"), strict=True):
        assert words in trial.reason
    assert set(psutil.Process().children(recursive=True)) <= others
    assert not [each for each in running_commands() if each[1:] == ["job.py", "hang"]]
