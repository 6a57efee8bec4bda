"""steady.py SHARE: trains for ever, and after each step spins for this share of its time."""

import sys
import time

import torch
from torch import nn

model = nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 10))
x, share = torch.randn(512, 256), float(sys.argv[1])
while True:
    model.zero_grad()
    # In CPU time, which stands still while the job waits for its turn.
    began_s = time.thread_time()
    model(x).square().mean().backward()
    with torch.no_grad():  # By hand, since an optimizer's imports would take most of a short run.
        for weight in model.parameters():
            weight -= 0.01 * weight.grad
    until_s = time.thread_time() + share * (time.thread_time() - began_s)
    while time.thread_time() < until_s:
        pass
