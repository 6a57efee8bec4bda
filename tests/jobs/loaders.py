"""Trains with one awkward loader after another, each in a process of its own, on torch.

Usage: loaders.py DATASET,SAMPLER,LOOP[,WORKERS]...
For each it prints a checksum of all that training left, and how many samples this process built.
"""

import collections
import copy
import dataclasses
import fcntl
import functools
import gc
import hashlib
import itertools
import json
import mmap
import os
import pathlib
import random
import signal
import sqlite3
import sys
import tempfile
import time
import traceback
import types
import weakref

import numpy as np
import psutil
import torch
from torch.utils import data

SIZE, EPOCHS, CHANGES_AT = 96, 3, (21, 22, 30)
SCALE = 1.0
SLEEP_S = float(os.environ.get("SLEEP_S", 0))
sys.samples_built = 0  # Where whyidle does not look.


class Rows(data.Dataset):
    offset = 0.0

    def __init__(self, extra=lambda self, index: 0.0, change=lambda self, step: None, **held):
        self.rows, self.extra, self.change = torch.randn(SIZE, 4), extra, change
        vars(self).update(held)

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        sys.samples_built += 1
        time.sleep(SLEEP_S)
        return {"x": self.rows[index] * SCALE + self.offset + self.extra(self, index), "y": index}


class Inheriting(Rows):
    pass


@dataclasses.dataclass(slots=True)
class Slotted:
    level: float = 0


class Trainer:
    step = 0


sys.trainer = Trainer()


class Stream(data.IterableDataset):
    change = staticmethod(lambda self, step: None)

    def __iter__(self):
        return ({"x": torch.randn(4), "y": index} for index in range(SIZE))


def undone_draw(_self, _index):
    with torch.random.fork_rng([]):
        return torch.rand(())


def count(self, _index):
    self.calls += 1
    return self.calls / 100


def count_in_shared_memory(self, _index):
    self.calls += 1
    return 0.0


def cache_on_disk(self, index):
    if index == 70:  # From C++, and seldom.
        torch.save(self.rows, self.folder / str(len(os.listdir(self.folder))))
    return len(os.listdir(self.folder))


def hidden_handle(read):
    file = os.open(__file__, os.O_RDONLY)
    return Rows(lambda self, index: sum(read(file, index)) / 100)


def reads_a_file():
    path = pathlib.Path(tempfile.mkdtemp(dir="."), "value")
    path.write_text("0")
    return Rows(lambda s, i: float(path.read_text()), lambda s, step: path.write_text(str(step)))


def frame():
    import pandas

    table = pandas.DataFrame({"value": np.arange(SIZE) / SIZE, "name": list(map(str, range(SIZE)))})

    def change(self, step):
        self.table.loc[:, "value"] += 1

    return Rows(lambda s, i: s.table.iloc[i]["value"] + s.table["value"][i], change, table=table)


def set_global(_self, step):
    global SCALE
    SCALE = step / 20


def write_all(name):
    def change(self, step):
        held = getattr(self, name)
        held[:] = [step / 20] * len(held)

    return change


def kill_workers(_self, _step):
    for each in psutil.Process().children():
        each.send_signal(signal.SIGKILL)


class Garbage:
    """Its finalizer takes a random number, so training changes if it is collected later."""

    def __init__(self):
        self.cycle = self

    def __del__(self):
        torch.rand(())


def litter(_self, _index):
    Garbage()
    return 0 * gc.collect(1)


def relabelled_map():
    path = pathlib.Path(tempfile.mkdtemp(dir="."), "labels.npy")
    np.save(path, np.ones(SIZE))
    labels, writable = np.load(path, mmap_mode="r"), np.load(path, mmap_mode="r+")
    return Rows(lambda s, i: float(labels[i]), lambda s, step: writable.fill(step / 20))


def locked_file():
    """As HDF5 does, it takes a lock that the loop's writing cannot share."""
    path = pathlib.Path(tempfile.mkdtemp(dir="."), "value")

    def locking(kind):
        with path.open("a") as file:
            fcntl.flock(file, kind | fcntl.LOCK_NB)
            time.sleep(SLEEP_S)
        return 0

    return Rows(lambda s, i: locking(fcntl.LOCK_SH), lambda s, step: locking(fcntl.LOCK_EX))


def with_database():
    database = sqlite3.connect(":memory:")
    return Rows(lambda s, i: database.execute("select ? / 99.0", [i]).fetchone()[0])


def in_this_process_only():
    owner = os.getpid()
    return Rows(lambda s, i: 1 / (os.getpid() == owner or i != 70))


def table(values, read=lambda held, index: held[index]):
    return Rows(lambda self, index: float(read(self.held, index)), write_all("held"), held=values)


def in_the_middle(values, write):
    """Far from its first and last pages."""
    middle = len(values) // 2
    return Rows(lambda s, i: float(s.held[middle]), lambda s, n: write(s.held, middle), held=values)


# The loop changes each of these in the middle of an epoch.
CHANGED = {
    "attribute": lambda: Rows(change=lambda self, step: setattr(self, "offset", step / 20)),
    "class-attribute": lambda: Rows(change=lambda self, step: setattr(Rows, "offset", step / 20)),
    "new-attribute": lambda: Inheriting(change=lambda s, step: setattr(Inheriting, "offset", step)),
    "mask": lambda: Rows(
        lambda self, index: float(self.held.sum()),
        lambda self, step: self.held.mask.put(step, True),
        held=np.ma.array(np.ones(SIZE) / SIZE, mask=np.zeros(SIZE)),
    ),
    "weak-reference": lambda: Rows(
        lambda self, index: self.weak().step,
        lambda self, step: setattr(self.weak(), "step", step / 20),
        weak=weakref.ref(sys.trainer),
    ),
    "global": lambda: Rows(change=set_global),
    "tensor": lambda: Rows(change=lambda self, step: self.rows.data.mul_(0.9)),
    "list": lambda: table([0.0] * SIZE),
    "long-list": lambda: table([0.0] * 5000),
    "array": lambda: table(np.zeros(SIZE)),
    "nested": lambda: Rows(
        lambda self, index: self.config.options["shift"][0],
        lambda self, step: self.config.options["shift"].insert(0, step / 20),
        config=types.SimpleNamespace(options={"shift": collections.deque([0])}),
    ),
    "slot": lambda: Rows(
        lambda self, index: self.config.level,
        lambda self, step: setattr(self.config, "level", step / 20),
        config=Slotted(),
    ),
    "frame": frame,
    "relabelled-map": relabelled_map,
}
# Workers' copies of these would go wrong, for the reason beside each.
UNCOPYABLE = {
    "own-generator": (
        lambda: Rows(lambda self, index: self.own.random(), own=np.random.default_rng(0)),
        "changes itself",
    ),
    "counter": (lambda: Rows(count, calls=0), "changes itself"),
    "iterator": (lambda: Rows(lambda s, i: next(s.n) / 99, n=itertools.count()), "changes itself"),
    "hidden-handle": (lambda: hidden_handle(lambda file, _: os.read(file, 1)), "one open file"),
    "database": (with_database, "a connection"),
    "this-process-only": (in_this_process_only, "ZeroDivisionError"),
}
# Workers give the same batches of these.
STEADY = {
    "plain": Rows,
    "unread-setting": lambda: Rows(
        lambda self, index: self.args.size,
        lambda self, step: vars(self.args).update(global_step=step),
        args=types.SimpleNamespace(size=1),
    ),
    "dtype": lambda: Rows(lambda s, i: torch.ones(4, dtype=s.dtype), dtype=torch.float32),
    "memory-map": lambda: Rows(lambda s, i: s.held[i] / 99, held=np.memmap(__file__, mode="r")),
    "paths": lambda: Rows(
        lambda self, index: len(str(self.paths[index])),
        paths=[pathlib.Path("a", str(index)) for index in range(SIZE)],
    ),
    "pread": lambda: hidden_handle(lambda file, index: os.pread(file, 1, index)),
}
DATASETS = {
    **CHANGED,
    **{name: make for name, (make, _) in UNCOPYABLE.items()},
    **STEADY,
    "large-array": lambda: in_the_middle(np.ones(2**21), lambda held, at: np.add.at(held, at, 1)),
    "stream": Stream,
    "variable": lambda: Rows(
        lambda self, index: len(os.environ.get("STAGE", "")),
        lambda self, step: os.environ.update(STAGE="x" * step),
    ),
    "file": reads_a_file,
    "locked-file": locked_file,
    "random": lambda: Rows(lambda self, index: random.random()),
    "numpy": lambda: Rows(lambda self, index: np.random.rand()),
    "torch": lambda: Rows(lambda self, index: torch.rand(())),
    "rare-draw": lambda: Rows(lambda s, i: i == 70 and random.random()),
    "undone-draw": lambda: Rows(undone_draw),
    "cache": lambda: Rows(functools.cache(lambda self, index: index / 99)),
    "shared-counter": lambda: Rows(count_in_shared_memory, calls=torch.zeros(1).share_memory_()),
    "map": lambda: Rows(lambda s, i: s.map.read_byte(), map=mmap.mmap(-1, 9999)),
    "writes": lambda: Rows(cache_on_disk, folder=pathlib.Path(tempfile.mkdtemp(dir="."))),
    "finalizer": lambda: Rows(litter),
    "killed": lambda: Rows(change=kill_workers),
}


class HardestFirst:
    """Reads the state of training for each sample."""

    loss = 0.0

    def __iter__(self):
        return (int(index + 1000 * self.loss) % SIZE for index in range(SIZE))


SAMPLERS = {
    "ordered": dict,
    "shuffled": lambda: {"shuffle": True},
    "own-generator": lambda: {"shuffle": True, "generator": torch.Generator().manual_seed(1)},
    "weighted": lambda: {"sampler": data.WeightedRandomSampler(torch.rand(SIZE), SIZE)},
    "lazy": lambda: {"sampler": type("Lazy", (), {"__iter__": lambda _: lazy_draws()})()},
    "hardest": lambda: {"sampler": HardestFirst()},
}
LOOPS = ("whole", "broken-off", "resumed", "rebuilt", "in-place")


def lazy_draws():
    return (int(torch.randint(SIZE, ())) for _ in range(SIZE))


def train(kind, sampler, loop, workers=0):
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    dataset = DATASETS[kind]()
    options = {} if kind == "stream" else SAMPLERS[sampler]()
    options["num_workers"] = int(workers)
    loader, step = data.DataLoader(dataset, 4, **options), 0
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
    optimizer, seen = torch.optim.Adam(model.parameters(), 0.01), []
    for _ in range(EPOCHS):
        loader = data.DataLoader(dataset, 4, **options) if loop == "rebuilt" else loader
        for batch in itertools.islice(loader, 19 if loop == "broken-off" else None):
            optimizer.zero_grad()
            x = batch["x"].float()
            loss = (model(x.mul_(2) if loop == "in-place" else x)[:, 0] - batch["y"] / SIZE).std()
            loss.backward()
            optimizer.step()
            seen.append(batch["y"])
            HardestFirst.loss, step = loss.item(), step + 1
            if step in CHANGES_AT:
                dataset.change(dataset, step)
        if loop == "resumed":
            state, saved = copy.deepcopy(optimizer.state_dict()), torch.get_rng_state()
            next(iter(loader))
            optimizer.load_state_dict(state)
            torch.set_rng_state(saved)
    left = [
        *model.parameters(),
        *seen,
        torch.rand(1),
        torch.as_tensor(getattr(dataset, "calls", 0)),
    ]
    draws = repr((random.random(), np.random.rand())).encode()
    checksum = hashlib.sha1(draws + b"".join(each.detach().numpy().tobytes() for each in left))
    return {"checksum": checksum.hexdigest(), "built": sys.samples_built, "pid": os.getpid()}


if __name__ == "__main__":
    torch.optim.Adam([torch.zeros(1)])  # Its imports take seconds.
    for case in sys.argv[1:]:
        if not os.fork():
            try:
                print(json.dumps({"case": case} | train(*case.split(","))), flush=True)
            except BaseException:
                traceback.print_exc()
            os._exit(0)
        os.wait()
