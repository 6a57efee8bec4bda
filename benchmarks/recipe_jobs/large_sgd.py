"""A narrow, deep network with SGD at the edge of stability: a larger batch is faster, and worse."""

import itertools
import time

import data
import torch
from torch import nn

torch.manual_seed(data.SEED)
train, valid = map(torch.tensor, data.text_windows(50000, 5))
hidden = [layer for _ in range(5) for layer in (nn.Linear(32, 32), nn.LayerNorm(32), nn.Tanh())]
model = nn.Sequential(nn.Embedding(128, 8), nn.Flatten(), *hidden, nn.Linear(32, 128))
optimizer = torch.optim.SGD(model.parameters(), lr=0.15, momentum=0.9)
scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, total_iters=2400)
loader = torch.utils.data.DataLoader(train, batch_size=64, shuffle=True, drop_last=True)
batches = itertools.chain.from_iterable(itertools.repeat(loader))
began_s = time.perf_counter()
for _ in range(2400):
    rows = next(batches)
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(rows[:, :-1]), rows[:, -1]).backward()
    optimizer.step()
    scheduler.step()
data.report(began_s, lambda: nn.functional.cross_entropy(model(valid[:, :-1]), valid[:, -1]).item())
