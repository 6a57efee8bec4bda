"""Loader fixes in the user's real run lose no batch, and give up on a dataset that changes."""

import itertools
import random
import sys

import pytest
from conftest import JOBS
from jobs import loaders

from probe.real_runs import EPOCHS, LOOP, ON, both, ordered, results
from whyidle.model.plan import Block


def compared(shell, cases, blocks):
    """Yields for each case its dataset, the share that it built itself, and why a fix gave up."""
    plain = results(shell.execute(sys.executable, JOBS / "loaders.py", *cases).stdout)
    stdout, reasons = ordered(shell, blocks, JOBS / "loaders.py", *cases, kept=blocks[-1].fixes)
    assert list(results(stdout)) == list(plain) == cases
    for case, after in results(stdout).items():
        assert after["checksum"] == plain[case]["checksum"], (case, reasons[after["pid"]])
        share = after["built"] / (plain[case]["built"] or 1)
        yield case.split(",")[0], share, reasons[after["pid"]].strip()


@pytest.mark.long
def test_workers_that_go_on_and_off_give_each_batch_once_or_say_why_not(shell):
    choice = random.Random(0)
    kinds = [*loaders.STEADY, *loaders.CHANGED, *loaders.UNCOPYABLE]
    cases = [
        f"{kind},{choice.choice(['ordered', 'shuffled', 'own-generator'])},{loop}"
        for kind, loop in zip(kinds, itertools.cycle(loaders.LOOPS))
    ]
    blocks = [Block(5, 2, fixes={"workers": "2"}), Block(1, 2), Block(1, 2, fixes={"workers": "1"})]
    for kind, built_share, reason in compared(shell, cases, blocks):
        if kind in loaders.STEADY:
            assert built_share < 0.4 and not reason, (kind, reason)
        else:
            said = loaders.UNCOPYABLE.get(kind, (None, "the loop changes the dataset"))[1]
            assert said in reason, (kind, reason)


def test_a_loader_that_has_workers_takes_more_and_loses_no_batch(shell):
    cases = [f"plain,{each},2" for each in ("shuffled,whole", "weighted,broken-off")]
    blocks = [Block(5, 2, fixes=each) for each in ({"workers": "3"}, {}, {"workers": "4"})]
    assert [reason for *_, reason in compared(shell, cases, blocks)] == ["", ""]


@pytest.mark.slow
def test_a_worker_that_is_killed_costs_a_wait_and_not_the_job(shell):
    ((*_, reason),) = compared(shell, ["killed,shuffled,whole"], [Block(1, 1, fixes=ON)])
    # It depends on whether the worker had sent its batch.
    assert "exited unexpectedly" in reason or "fails with it, with Connection" in reason


@pytest.mark.parametrize(
    ("change", "in_force"),
    [
        ("", {"workers=2", "persistent_workers=true"}),
        ("after_epoch = lambda: setattr(data, 'level', epoch)", {"workers=2"}),
        (
            "after_epoch = lambda: data.labels[990:1020].fill(epoch)",
            {"workers=2"},
        ),
        ("after_step = lambda: step == 30 and setattr(data, 'level', epoch)", set()),
    ],
    ids=["never", "between epochs", "a part of a large array", "during an epoch"],
)
def test_applied_workers_go_off_as_far_as_a_change_to_the_dataset_needs(shell, change, in_force):
    outcome = shell.applying("workers=2 persistent_workers=true", EPOCHS, change, LOOP)
    assert (
        outcome.stdout.split("\n")[0]
        == shell.execute(sys.executable, "job.py").stdout.split("\n")[0]
    )
    assert outcome.in_force == in_force
    assert ("the loop changes the dataset" in outcome.stderr) == bool(change)


def test_a_pass_in_the_middle_of_an_epoch_leaves_that_epoch_whole(shell):
    peeking = "after_step = lambda: step == 9 and next(iter(loader))"
    outcome = shell.applying("workers=1 persistent_workers=true", EPOCHS, peeking, LOOP)
    assert outcome.stdout.split()[:4] == shell.execute(sys.executable, "job.py").stdout.split()[:4]
    assert outcome.in_force == {"workers=1"} and "in the middle of an epoch" in outcome.stderr


def test_a_trainer_that_owns_its_loader_and_collator_keeps_its_fixes_and_is_freed(shell):
    job = """
        import gc, weakref, torch
        class Fold:
            def __init__(self, size):
                rows, self.steps, self.scale = torch.randn(size, 4), 0, 2
                self.loader = torch.utils.data.DataLoader(rows, 4, True, collate_fn=self.collate)
            def collate(self, rows):
                return self.scale * torch.stack(rows)
            def train(self):
                for batch in self.loader:
                    model(batch).sum().backward()
                    optimizer.step()
                    self.steps += 1
                print(self.steps)
                return weakref.ref(self)
        model = torch.nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.001)
        folds = [Fold(size).train() for size in (82, 83, 82)]
        gc.collect()
        print(sum(each() is not None for each in folds))
    """
    outcome = shell.applying("workers=1 batch_size=16", job)
    assert outcome.stdout.split() == ["6", "6", "6", "0"] and "itself off" not in outcome.stderr


def test_an_error_of_the_jobs_own_sampler_reaches_it_and_blames_no_fix(shell):
    failing = """
        def indices():
            yield from range(20)
            raise KeyError("no such class")
        options["sampler"] = type("Sampler", (), {"__iter__": lambda _: indices()})()
    """
    shell.write('fixes = ["workers=1"]', name="whyidle.toml")
    outcome = shell.python(shell.write(EPOCHS, failing, LOOP), flags=["--light", "--apply", "."])
    assert outcome.code == 1 and "KeyError: 'no such class'" in outcome.stderr
    assert "itself off" not in outcome.stderr and "/probe/" not in outcome.stderr


def test_applied_workers_never_show_on_the_jobs_loader_or_in_its_pickle(shell):
    end = """
        import pickle
        print(loader.num_workers, b"whyidle" in pickle.dumps(loader))
    """
    outcome = shell.applying("workers=1 persistent_workers=true", EPOCHS, LOOP, end)
    assert outcome.stdout.split()[-3:] == ["0", "0", "False"] and len(outcome.in_force) == 2


def test_a_real_run_that_gets_no_further_order_switches_off_what_was_on_trial(shell):
    noting = """
        import itertools, time
        threads = []
        after_step = lambda: time.sleep(0.03) or threads.append(torch.get_num_threads())
    """
    job = shell.write(EPOCHS, noting, LOOP, "print(*(n for n, _ in itertools.groupby(threads)))")
    stdout, _ = ordered(shell, [Block(1, 1, fixes={"threads": "2"})], job, kept={})
    assert stdout.splitlines()[-1] == "1 2 1"


ODD_LOADERS = {
    "a dataset with no length": """
        def unknown(self):
            raise NotImplementedError
        Rows.__len__, options["sampler"] = unknown, range(80)
    """,
    "a subclass that chooses its own batches": """
        class Reversed(torch.utils.data.DataLoader):
            _index_sampler = property(lambda self: list(self.batch_sampler)[:9:-1])
        torch.utils.data.DataLoader = Reversed
    """,
    "batches that the job skips": """
        class Resumed(torch.utils.data.DataLoader):
            def __iter__(self):
                iterator = super().__iter__()
                for _ in range(5):
                    next(iterator._sampler_iter)
                return iterator
        torch.utils.data.DataLoader = Resumed
    """,
}


@pytest.mark.parametrize("kind", ODD_LOADERS)
def test_an_odd_loader_gives_the_plain_runs_batches(shell, kind):
    blocks = [Block(5, 2, fixes=each) for each in (ON, {}, ON)]
    built, _ = both(shell, EPOCHS, ODD_LOADERS[kind], LOOP, blocks=blocks)
    assert (built == 180) if "subclass" in kind else built < 240


def test_a_failure_of_workers_that_deliver_out_of_order_costs_no_sample(shell):
    job = """
        import time
        def sample(self, index):
            time.sleep(0.3 * (index == 6))
            assert index != 20 or torch.utils.data.get_worker_info().num_workers == 2
            return torch.full((4,), float(index))
        Rows.__getitem__, seen = sample, []
        options = {"num_workers": 2, "in_order": False}
        after_step = lambda: seen.extend(batch[:, 0])
    """
    outcome = shell.applying("workers=3", EPOCHS, job, LOOP, "print(*map(int, sorted(seen)))")
    assert outcome.stdout.splitlines()[-1].split() == [str(n // 3) for n in range(240)]
    assert "the loader fails with it" in outcome.stderr


def test_persistent_workers_serve_a_stream_whose_last_iterator_is_still_held(shell):
    job = """
        class Stream(torch.utils.data.IterableDataset):
            def __iter__(self):
                return iter(torch.ones(6, 4))
        loader = torch.utils.data.DataLoader(Stream(), 2, num_workers=1)
        model = torch.nn.Linear(4, 1)
        optimizer, batches = torch.optim.SGD(model.parameters(), 0.01), iter(loader)
        for step in range(12):
            if (batch := next(batches, None)) is None:
                batch = next(batches := iter(loader))
            model(batch).sum().backward()
            optimizer.step()
    """
    assert shell.applying("persistent_workers=true", EPOCHS, job).in_force


def test_a_dataset_that_cannot_be_watched_gets_no_workers(shell):
    outcome = shell.applying("workers=1", EPOCHS, "data._mgr = 'no data frame'", LOOP)
    assert outcome.stdout.split()[-1] == "240" and "cannot be watched" in outcome.stderr


def test_added_workers_never_run_the_script_again(shell):
    """As they would from Python 3.14, whose default this stands for."""
    server = "torch.multiprocessing.set_start_method('forkserver')\nprint('BEGUN', file=sys.stderr)"
    outcome = shell.applying("workers=2", EPOCHS, server, LOOP)
    assert outcome.in_force == {"workers=2"} and outcome.stderr.count("BEGUN") == 1


def test_a_stream_that_the_loop_changes_goes_on_from_its_place(shell):
    stream = """
        class Stream(torch.utils.data.IterableDataset):
            def __iter__(self):
                return (Rows.__getitem__(self, index) for index in range(80))
        data = Stream()
        data.level, data.labels = 1, Rows.labels
        after_step = lambda: step == 30 and setattr(data, 'level', epoch + 2)
    """
    outcome = shell.applying("workers=1", EPOCHS, stream, LOOP)
    assert (
        outcome.stdout.split("\n")[0]
        == shell.execute(sys.executable, "job.py").stdout.split("\n")[0]
    )
    assert "the loop changes the dataset" in outcome.stderr


def test_workers_that_cannot_start_leave_the_job_as_it_was(shell):
    built, reasons = both(shell, EPOCHS, "import torch._dynamo\nos.fork = lambda: 1 / 0", LOOP)
    assert built == 240 and "ZeroDivisionError" in reasons


def test_each_start_of_workers_gets_random_draws_of_its_own(shell):
    drawing = """
        import random
        draw = lambda rows: torch.tensor([random.random(), np.random.rand(), torch.rand(()), 0])
        options["collate_fn"] = draw
        draws = []
        after_step = lambda: draws.extend(batch[:3].tolist())
    """
    blocks = [Block(5, 3, fixes=each) for each in (ON, {}, ON, {}, ON)]
    job = shell.write(EPOCHS, drawing, LOOP, "print(len(set(draws)) > 0.99 * len(draws))")
    stdout, reasons = ordered(shell, blocks, job, kept=ON)
    assert stdout.split()[-1] == "True" and int(stdout.split()[-2]) < 120, reasons


def test_at_exact_no_order_reaches_the_loader(shell):
    unpatched = "assert type(iter(torch.utils.data.DataLoader([]))).__module__.startswith('torch')"
    assert both(shell, EPOCHS, unpatched, LOOP, allowed="exact")[0] == 240


@pytest.mark.parametrize(
    "valid",
    [
        "DataLoader(rows, 5, sampler=DistributedSampler(rows, 1, 0, shuffle=False))",
        "DataLoader(rows, 5, sampler=SubsetRandomSampler(range(100)))",
        "shuffled(rows[:100], 5)",
    ],
)
def test_a_validation_loader_keeps_its_batch_size(shell, valid):
    job = f"""
        import torch
        from torch.utils.data import DataLoader, DistributedSampler, SubsetRandomSampler
        rows, model = torch.randn(400, 8), torch.nn.Linear(8, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        shuffled = lambda rows, size: DataLoader(rows, size, shuffle=True)
        for first in (0, 1):  # The second time, it is built before the training loader.
            loaders = [{valid} if n != first else shuffled(rows, 4) for n in (0, 1)]
            for batch in loaders[first]:
                model(batch).square().mean().backward()
                optimizer.step()
            print(len(batch), len(next(iter(loaders[1 - first]))))
    """
    assert shell.applying("batch_size=40", job).stdout.split() == ["40", "5"] * 2


def test_a_shuffled_validation_loader_that_is_built_first_gets_its_size_back(shell):
    job = """
        import torch
        from torch.utils.data import DataLoader
        rows, model = torch.randn(400, 8), torch.nn.Linear(8, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        valid = DataLoader(rows[:100], 5, shuffle=True)
        for batch in DataLoader(rows, 4, shuffle=True):
            model(batch).square().mean().backward()
            optimizer.step()
        print(*{len(each) for each in valid}, len(valid))
    """
    outcome = shell.applying("batch_size=40", job)
    assert outcome.stdout.split() == ["5", "20"] and not outcome.in_force


TRAINERS = {
    "lightning": """
        import lightning
        class Module(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = model
            def training_step(self, batch):
                return self.net(**batch)["loss"]
            def configure_optimizers(self):
                return torch.optim.Adam(self.parameters())
        quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False)
        lightning.Trainer(max_epochs=2, **quiet).fit(Module(), torch.utils.data.DataLoader(
            data, 4, True, collate_fn=collate))
    """,
    "transformers": """
        from transformers import Trainer, TrainingArguments
        options = TrainingArguments("out", per_device_train_batch_size=4, num_train_epochs=2,
            disable_tqdm=True, report_to="none", logging_strategy="no")
        trainer = Trainer(model, options, collate, data)
        trainer.log = lambda *_: None
        trainer.train()
    """,
}


@pytest.mark.parametrize("trainer", TRAINERS)
@pytest.mark.slow
def test_a_librarys_trainer_ends_with_the_same_weights(shell, trainer):
    start = """
        import sys, datasets, torch
        torch.manual_seed(0)
        sys.built = 0
        data = datasets.Dataset.from_dict({"x": torch.randn(100, 4).tolist()}).with_format("torch")
        def collate(samples):
            sys.built += 1
            return torch.utils.data.default_collate(samples)
        class Model(torch.nn.Linear):
            def forward(self, x):
                return {"loss": super().forward(torch.dropout(x, 0.5, True)).square().mean()}
        model = Model(4, 1)
    """
    end = "print(model.weight.tolist(), torch.rand(1).item()); print(sys.built)"
    built, reasons = both(shell, start, TRAINERS[trainer], end)
    assert built < 25 and not reasons.strip()
