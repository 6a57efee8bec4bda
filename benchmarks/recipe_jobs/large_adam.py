"""A wide network whose batch already fills a core, with Adam at a rate that suits it."""

import time

import data
import torch
from torch import nn

torch.manual_seed(data.SEED)
train, valid = map(torch.tensor, data.text_windows(36000, 7))
layers = [nn.Embedding(128, 32), nn.Flatten(), nn.Linear(192, 768), nn.ReLU()]
model = nn.Sequential(*layers, nn.Linear(768, 512), nn.ReLU(), nn.Linear(512, 128))
optimizer = torch.optim.Adam(model.parameters(), lr=0.002)
loader = torch.utils.data.DataLoader(train, batch_size=256, shuffle=True)
began_s = time.perf_counter()
for _ in range(3):
    for rows in loader:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(rows[:, :-1]), rows[:, -1]).backward()
        optimizer.step()
data.report(began_s, lambda: nn.functional.cross_entropy(model(valid[:, :-1]), valid[:, -1]).item())
