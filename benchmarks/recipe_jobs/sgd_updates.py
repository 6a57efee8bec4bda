"""A deep network on a table with SGD, counted in updates, with a warm-up and a cosine."""

import math
import time

import data
import torch
from torch import nn

UPDATES = 16000
WARM_UP = 800
torch.manual_seed(data.SEED)
x, y, valid_x, valid_y = map(torch.tensor, data.table(60000))
blocks = [nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.ReLU()) for _ in range(4)]
model = nn.Sequential(nn.Linear(24, 64), *blocks, nn.Linear(64, 10))
loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), 8, shuffle=True)


def factor(update):
    if update < WARM_UP:
        return (update + 1) / WARM_UP
    return (1 + math.cos(math.pi * (update - WARM_UP) / (UPDATES - WARM_UP))) / 2


def validate():
    with torch.no_grad():
        return nn.functional.cross_entropy(model(valid_x), valid_y).item()


optimizer = torch.optim.SGD(model.parameters(), lr=0.004, momentum=0.9)
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
done, began_s = 0, time.perf_counter()
while done < UPDATES:
    for rows, labels in loader:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(rows), labels).backward()
        optimizer.step()
        scheduler.step()
        done += 1
        if done % 4000 == 0:
            print(done, validate())
        if done >= UPDATES:
            break
data.report(began_s, validate)
