"""Small trainers for the tuning benchmark, each with one fault, and its cures by hand.

slow-start has three, and takes half a minute to start.

Usage: faults.py FAULT [CURE]
With SAMPLES_FILE set, it keeps its own count of the samples there, and its own clock.
"""

import gc
import itertools
import math
import os
import random
import struct
import sys
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

fault, cure = [*sys.argv[1:], ""][:2]
torch.manual_seed(0)
torch.set_num_threads(int(cure or 32) if fault == "threads" else 1)
torch.autograd.set_detect_anomaly(fault in ("debug", "slow-start") and not cure)
time.sleep(25 * (fault == "slow-start"))


class Signals(Dataset):
    def __init__(self, count: int) -> None:
        self.rows = torch.randn(count, 128)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        if fault == "busy-input":
            sum(math.sin(k) for k in range(6000))
        elif fault in ("waiting-input", "slow-start"):
            time.sleep(0.002)
        return self.rows[index], int(self.rows[index, 0] > 0)


def pad(examples: list) -> tuple[torch.Tensor, torch.Tensor]:
    texts, labels = zip(*examples, strict=True)
    return nn.utils.rnn.pad_sequence(texts, batch_first=True), torch.tensor(labels)


class TextModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words = nn.Sequential(nn.Embedding(500, 256, 0), nn.Linear(256, 512), nn.GELU())
        self.head = nn.Linear(512, 2)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        real = (ids > 0)[..., None]
        return self.head((self.words(ids) * real).sum(1) / real.sum(1))


def text_loader() -> DataLoader:
    rng = random.Random(0)
    lengths = [
        rng.randint(100, 200) if rng.random() < 0.1 else rng.randint(5, 20) for _ in range(1600)
    ]
    data = [(torch.randint(1, 500, (length,)), length % 2) for length in lengths]
    if not cure:
        return DataLoader(data, batch_size=32, shuffle=True, collate_fn=pad)
    order = sorted(range(len(data)), key=lengths.__getitem__)
    batches = [order[start : start + 32] for start in range(0, len(order), 32)]
    rng.shuffle(batches)
    return DataLoader(data, batch_sampler=batches, collate_fn=pad)


def slow_start(_worker: int) -> None:
    time.sleep(0.3)


deep = fault in ("debug", "threads", "small-batch")
widths = [128] * 12 if deep else [128, 768, 768]
layers = [
    [nn.Linear(*pair), nn.LayerNorm(pair[1]), nn.ReLU()] for pair in itertools.pairwise(widths)
]
model: nn.Module = nn.Sequential(*itertools.chain(*layers), nn.Linear(widths[-1], 2))
if fault == "padding":
    model, loader = TextModel(), text_loader()
elif fault == "restart":
    options = {"num_workers": 1, "worker_init_fn": slow_start, "persistent_workers": bool(cure)}
    loader = DataLoader(Signals(1280), batch_size=128, **options)
else:
    size = int(cure or 4) if fault == "small-batch" else 32 if "input" in fault else 128
    size = 32 if fault == "slow-start" else size
    workers = int(cure or 0) if "input" in fault or fault == "slow-start" else 0
    loader = DataLoader(Signals(64000), batch_size=size, shuffle=True, num_workers=workers)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
samples, counter = 0, os.open(os.environ.get("SAMPLES_FILE", os.devnull), os.O_WRONLY)
while True:
    for x, y in loader:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
        samples += len(y)
        os.pwrite(counter, struct.pack("dd", samples, time.monotonic()), 0)
        if fault in ("gc", "slow-start") and not cure:
            gc.collect()
