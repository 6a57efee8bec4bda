"""A small classifier. It runs a block of steps for each line it reads, and gives their times."""

import argparse
import json
import os
import sys
import time

import torch
from torch import nn
from torch.utils.data import DataLoader

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--width", type=int, default=8)
width = parser.parse_args().width

os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])  # Cores may differ in speed.
torch.manual_seed(0)
torch.set_num_threads(1)
model = nn.Sequential(nn.Linear(32, width), nn.ReLU(), nn.Linear(width, width))
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
data = [(torch.randn(32, 32), torch.randint(2, (32,)))] * 100_000
batches = iter(DataLoader(data, batch_size=None))

for line in sys.stdin:
    steps_s = []
    for _ in range(int(line)):
        start_s = time.perf_counter()
        x, y = next(batches)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
        steps_s.append(time.perf_counter() - start_s)
    print(json.dumps({"steps_s": steps_s}), flush=True)
