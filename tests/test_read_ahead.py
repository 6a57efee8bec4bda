"""Workers that go on and off in the user's real run leave every bit of its result as it was."""

import itertools
import json
import random
import sys
import tempfile
from pathlib import Path

import pytest
from conftest import JOBS
from jobs import loaders

from whyidle.collect.launcher import prepare_probe
from whyidle.model.plan import Block, Order, Plan
from whyidle.probe.core import heap
from whyidle.tune.job import write_order

KINDS = ("FixState", "Note")


def ordered(shell, blocks, *command, kept=None, allowed="exact"):
    """Runs these blocks as --auto would. Gives the output, and why each process gave up."""
    folder, plain = Path(tempfile.mkdtemp(dir=shell.folder)), shell.env
    probe = prepare_probe(folder, None, True, Plan({}, online=allowed))
    ours = {name: probe[name] for name in probe if name.startswith("WHYIDLE_")}
    shell.env = plain | ours | {"PYTHONPATH": f"{folder / 'boot'}:{plain['PYTHONPATH']}"}
    write_order(folder, 1, Order(blocks, kept or {}))
    outcome, shell.env = shell.execute(sys.executable, *command), plain
    assert outcome.code == 0 and "Traceback" not in outcome.stderr, outcome.stderr
    reasons = {}
    for path in folder.glob("*.jsonl"):
        records = map(json.loads, path.read_text().splitlines())
        said = [each[-1] if each[0] == "Note" else each[3] for each in records if each[0] in KINDS]
        reasons[int(path.name.split("-")[0])] = " ".join(filter(None, said))
    return outcome.stdout, reasons


def results(stdout):
    lines = stdout.splitlines()
    return {each["case"]: each for each in map(json.loads, filter(lambda n: n != "seen", lines))}


@pytest.mark.parametrize("half", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_weights_and_random_state_are_those_of_the_plain_run(shell, half):
    choice = random.Random(half)
    fixed = ["ordered", "shuffled", "own-generator", "weighted"]
    cases = [
        f"{kind},{choice.choice(fixed[:3] if kind in loaders.IMPURE else fixed)},{loop}"
        for kind, loop in zip([*loaders.PURE, *loaders.IMPURE], itertools.cycle(loaders.LOOPS))
    ]
    cases = [*cases, "plain,lazy,whole", "plain,hardest,whole"][half::2]
    on = {"workers": str(2 + half)}
    blocks = [Block(1, choice.randint(1, 4), fixes=each) for each in (on, {}, on)]
    plain = shell.execute(sys.executable, JOBS / "loaders.py", *cases).stdout
    stdout, reasons = ordered(shell, blocks, JOBS / "loaders.py", *cases, kept=on)
    assert stdout.count("seen") == plain.count("seen")
    assert list(results(stdout)) == list(results(plain)) == cases
    for case, before, after in zip(
        cases, *(results(n).values() for n in (plain, stdout)), strict=True
    ):
        (kind, sampler, _), reason = case.split(","), reasons[after["pid"]]
        assert after["checksum"] == before["checksum"], case
        if kind in loaders.IMPURE:
            assert loaders.IMPURE[kind][1] in reason, case
        elif sampler in fixed:
            assert not reason and after["built"] < 0.6 * before["built"], (case, reason)
        else:
            assert "sampler's choices" in reason, case


@pytest.mark.parametrize(
    ("fixes", "also"),
    [
        ({"workers": "4"}, {"torch": "draws random", "counter": "changes the dataset"}),
        ({"persistent_workers": "true"}, {"torch": "", "counter": "a worker changes its dataset"}),
        pytest.param({"workers": "4", "persistent_workers": "true"}, {}, marks=pytest.mark.slow),
    ],
)
def test_a_loader_that_has_workers_ends_as_in_the_plain_run(shell, fixes, also):
    also = {"plain": "", **also}
    cases = [f"{kind},shuffled,whole,2" for kind in ("attribute", "large-array", *also)]
    cases += ["list,lazy,in-place,2", "list,hardest,broken-off,2", "list,weighted,resumed,2"]
    ahead = {name: value for name, value in fixes.items() if name == "workers"}
    blocks = [Block(10, 2, fixes=ahead), Block(1, 2, fixes={}), Block(40, 2, fixes=fixes)]
    plain = results(shell.execute(sys.executable, JOBS / "loaders.py", *cases).stdout)
    stdout, reasons = ordered(shell, blocks, JOBS / "loaders.py", *cases, kept=fixes)
    for case, after in results(stdout).items():
        assert after["checksum"] == plain[case]["checksum"], case
        said, reason = also.get(case.split(",")[0]), reasons[after["pid"]]
        assert said is None or (said in reason and bool(reason.strip()) == bool(said)), reason
    assert results(stdout).keys() == plain.keys()


EPOCHS = """
    import os, random, sys, numpy as np, torch
    class Rows(torch.utils.data.Dataset):
        def __len__(self):
            return 80
        def __getitem__(self, index):
            return torch.full((4,), index / 80 + extra())
    if __name__ == "__main__":
        torch.manual_seed(0)
        model, pids = torch.nn.Linear(4, 1), set()
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        loader = torch.utils.data.DataLoader(Rows(), 2, True, num_workers=1, **options)
        for _ in range(5):
            for batch in loader:
                optimizer.zero_grad()
                model(batch).sum().backward()
                optimizer.step()
            pids |= {each.pid for each in torch.multiprocessing.active_children()}
        print(model.weight.tolist(), torch.rand(1).item())
        print(len(pids))
"""
KEPT = [Block(1, 1, fixes={"persistent_workers": "true"})]


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_kept_workers_are_seeded_and_initialised_as_new_ones_are(shell, method):
    drawing = f"""
        def seed(_worker):
            random.seed(torch.initial_seed() + 1)
        extra = lambda: random.random() + np.random.rand() + torch.rand(()).item()
        options = dict(worker_init_fn=seed, multiprocessing_context={method!r})
    """
    kept, reasons = both(shell, drawing, EPOCHS, blocks=KEPT)
    assert kept == 1 and "itself off" not in reasons


def test_the_workers_of_another_loader_are_never_taken_for_those_kept(shell):
    """After an epoch is broken off, the next loader's workers may get the addresses of its own."""
    job = """
        import torch
        from torch.utils.data import DataLoader
        def at_the_latest_address(kind, **options):
            made = [object.__new__(kind) for _ in range(20000)]
            process = next((each for each in made if id(each) == kind.address), made[0])
            kind.address = id(process)
            return process
        torch.multiprocessing.Process.address = None
        torch.multiprocessing.Process.__new__ = at_the_latest_address
        torch.manual_seed(0)
        model = torch.nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        training = DataLoader(torch.rand(80, 4), 2, num_workers=1)
        validation = DataLoader(torch.rand(80, 4), 2, num_workers=1)
        for _ in range(6):
            for _, batch in zip(range(10), training):
                optimizer.zero_grad()
                model(batch).sum().backward()
                optimizer.step()
            with torch.no_grad():
                scores = [model(batch) for batch in validation]
        print(model.weight.tolist(), 0, sep="\\n")
    """
    assert "itself off" not in both(shell, job, blocks=KEPT)[1]


def test_helpers_stop_when_shared_memory_is_full(shell):
    full = """
        import shutil, types
        shutil.disk_usage = lambda path: types.SimpleNamespace(free=10)
        options, extra = {}, lambda: 0
    """
    assert "/dev/shm" in both(shell, full, EPOCHS, blocks=[Block(30, 1, fixes={"workers": "2"})])[1]


@pytest.mark.slow
def test_a_worker_with_state_that_cannot_be_watched_is_not_kept(shell):
    hidden = """
        import itertools, sys
        sys.calls, options = itertools.count(), {}
        extra = lambda: next(sys.calls) / 100
    """
    assert "differs once a worker" in both(shell, hidden, EPOCHS, blocks=KEPT)[1]


BATCHES = """
    import hashlib, os, sys, numpy as np, torch
    torch.manual_seed(0)
    rows, seen = torch.randn(400, 4, 6), hashlib.sha1()
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    sys.built = 0
    def counting(samples):
        sys.built += 1
        return collate(samples)
    for batch in torch.utils.data.DataLoader(rows, 8, True, collate_fn=counting):
        optimizer.zero_grad()
        model(use(batch)).sum().backward()
        optimizer.step()
    print(model.weight.tolist(), rows.sum().item(), seen.hexdigest())
    print(sys.built)
"""
ON = [Block(1, 1, fixes={"workers": "2"})]


def both(shell, *sources, blocks=ON, **options):
    """The plain result is checked. Gives how many batches the job built itself, and the reasons."""
    job = shell.write(*sources)
    plain = shell.execute(sys.executable, job).stdout
    stdout, reasons = ordered(shell, blocks, job, kept=blocks[-1].fixes, **options)
    assert stdout.splitlines()[0] == plain.splitlines()[0]
    return int(stdout.splitlines()[1]), " ".join(reasons.values())


def test_a_batch_keeps_its_layout_and_what_its_parts_share(shell):
    parts = """
        def collate(samples):
            whole = torch.stack(samples)
            labels = whole.numpy().copy().transpose(2, 0, 1)
            return whole, whole.mT[:, 1:], whole, whole.bfloat16(), whole[:0], labels, "text"
        def use(batch):
            batch[0].mul_(2)
            facts = [(n.stride(), n.storage_offset(), n.data_ptr() % 64) for n in batch[:4]]
            seen.update(repr((facts, batch[2] is batch[0], batch[5].strides, batch[3:])).encode())
            return batch[1]
    """
    built, reasons = both(shell, parts, BATCHES)
    assert built < 20 and not reasons.strip()


@pytest.mark.parametrize(
    ("collate", "said"),
    [
        ("list", "the dataset's own objects"),
        ("lambda rows: [whole := torch.stack(rows)[0], whole.numpy()[1:]]", "share memory"),
    ],
)
def test_a_batch_with_views_that_a_copy_would_part_is_left_alone(shell, collate, said):
    views = f"collate, use = ({collate}), lambda batch: batch[0].mul_(2).T"
    built, reasons = both(shell, views, BATCHES)
    assert built == 50 and said in reasons


STACKED = """
    collate = lambda samples: torch.stack(samples).mT
    use = lambda batch: batch
"""


@pytest.mark.parametrize(
    ("trouble", "said"),
    [
        ("resource.setrlimit(resource.RLIMIT_FSIZE, (2**20,) * 2)", "a worker died"),
        ("os.fork = lambda: 1 / 0", "ZeroDivisionError"),
        ("os.uname = None", "switched off"),  # Inside the switch itself.
    ],
)
def test_trouble_returns_the_job_to_its_plain_behaviour(shell, trouble, said):
    built, reasons = both(shell, "import os, resource, torch._dynamo", trouble, STACKED, BATCHES)
    assert built == 50 and said in reasons


def test_numerics_lets_workers_draw_and_each_batch_gets_draws_of_its_own(shell):
    drawing = """
        import random
        collate = lambda samples: [random.random(), np.random.rand(), torch.rand(()).item()]
        draws = set()
        def use(batch):
            assert draws.isdisjoint(batch)
            draws.update(batch)
            return torch.ones(4)
    """
    built, reasons = both(shell, drawing, BATCHES, allowed="numerics")
    assert built < 20 and not reasons.strip()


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


def test_a_collection_that_frees_much_is_never_skipped(shell):
    job = """
        import gc, itertools, weakref
        steps = itertools.count()
        collate, alive = (lambda samples: torch.stack(samples).mT), weakref.WeakSet()
        def use(batch):
            garbage = torch.ones(SIZE)
            garbage.cycle = garbage
            alive.add(garbage)
            del garbage
            gc.collect(1)
            sys.built += 100 * bool(alive)
            if next(steps) == 40:  # As between two stages.
                gc.collect()
                assert not alive
            return batch
    """
    blocks = [Block(1, 1, fixes={"gc": "rare"})]
    assert both(shell, "SIZE = 2**24", job, BATCHES, blocks=blocks)[0] == 50
    assert both(shell, "SIZE = 1", job, BATCHES, blocks=blocks)[0] > 1000


def test_a_control_groups_limit_counts_and_its_file_cache_does_not(tmp_path):
    stat = "anon 5\ninactive_file 70\nactive_file 30\n"
    for name, text in (("max", "1000\n"), ("current", "900\n"), ("stat", stat)):
        (tmp_path / f"memory.{name}").write_text(text)
    assert heap.available_bytes(str(tmp_path)) == 200
    (tmp_path / "memory.max").write_text("max\n")
    assert heap.available_bytes(str(tmp_path)) > 2**20
