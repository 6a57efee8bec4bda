import time

import torch
from common import FIXED, update
from torch import nn

layers = nn.ModuleList(nn.Linear(4096, 4096) for _ in range(8)).cuda().half()
layers[:-1].requires_grad_(False)
optimizer = torch.optim.SGD(layers[-1].parameters(), lr=1e-3)
x = torch.randn(8192, 4096, device="cuda").half()
for _ in range(40):
    hidden, peaks = x, []
    for layer in layers:
        hidden = layer(hidden).tanh()
        peaks.append(hidden.max() if FIXED else hidden.max().item())  # blame
        until_s = time.perf_counter() + 0.0007
        while time.perf_counter() < until_s:  # Host work that a full queue would hide.
            pass
    update(optimizer, hidden.square().mean())
