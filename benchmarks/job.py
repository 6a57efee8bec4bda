"""A small classifier for the overhead benchmark. It runs a block of steps for each line it reads.

It answers with the time of each step. With --pad-ms, every step also does that much arithmetic,
untimed: the step is then as long, and the caches as cold, as in a real job, without its noise.
"""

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
parser.add_argument("--pad-ms", type=float, default=0)
parser.add_argument(
    "--form", default="loader", choices=["loader", "tokens", "no-loader", "by-hand"]
)
options = parser.parse_args()

os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])  # Cores may differ in speed.
torch.manual_seed(0)
torch.set_num_threads(1)
has_tokens = options.form == "tokens"
first = nn.EmbeddingBag(100, options.width) if has_tokens else nn.Linear(32, options.width)
model = nn.Sequential(first, nn.ReLU(), nn.Linear(options.width, options.width))
optimizer = model if options.form == "by-hand" else torch.optim.SGD(model.parameters(), lr=1e-3)
real = torch.arange(32) < torch.randint(16, 33, (32, 1))
inputs = torch.randint(1, 100, (32, 32)) * real if has_tokens else torch.randn(32, 32)
data = [(inputs, torch.randint(2, (32,)))] * 100_000
batches = iter(data if options.form == "no-loader" else DataLoader(data, batch_size=None))
rows, weights = torch.randn(8, 768), torch.randn(768, 768)

for line in sys.stdin:
    steps_s, other_threads_s = [], time.thread_time() - time.process_time()
    for _ in range(int(line)):
        until_s = time.perf_counter() + options.pad_ms / 1000
        while time.perf_counter() < until_s:
            rows @ weights
        start_s = time.perf_counter()
        x, y = next(batches)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        if options.form == "by-hand":
            for weight in model.parameters():
                weight.data -= 1e-3 * weight.grad
        else:
            optimizer.step()
        steps_s.append(time.perf_counter() - start_s)
    other_threads_s += time.process_time() - time.thread_time()
    print(json.dumps({"steps_s": steps_s, "other_threads_s": other_threads_s}), flush=True)
