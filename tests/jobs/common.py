"""What the planted jobs share. In each, `# blame` marks the lines that a finding may name first."""

import sys

import torch
from torch import nn

FIXED = "--fixed" in sys.argv
DEVICE = "cuda" if "--cuda" in sys.argv else "cpu"
# A GPU needs far more arithmetic than a CPU before it is the limit.
WIDTH = 6144 if DEVICE == "cuda" else 768

torch.manual_seed(0)
torch.set_num_threads(1)


def classifier(inputs=128):
    layers = [nn.Linear(inputs, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU()]
    model = nn.Sequential(*layers, nn.Linear(WIDTH, 10)).to(DEVICE)
    return model, torch.optim.SGD(model.parameters(), lr=0.01)


def batch(size=256, inputs=128):
    return torch.randn(size, inputs, device=DEVICE), torch.randint(10, (size,), device=DEVICE)


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def train_step(model, optimizer, x, y):
    loss = nn.functional.cross_entropy(model(x.to(DEVICE)), y.to(DEVICE))
    update(optimizer, loss)
    return loss
