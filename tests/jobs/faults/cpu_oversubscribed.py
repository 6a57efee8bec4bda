import os

import torch
from common import FIXED, update
from torch import nn

os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
torch.set_num_threads(1 if FIXED else 32)  # blame
model = nn.Sequential(
    *(nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), nn.ReLU()) for _ in range(4))
)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
x = torch.randn(32, 16, 32, 32)
for _ in range(50):
    update(optimizer, model(x).square().mean())
