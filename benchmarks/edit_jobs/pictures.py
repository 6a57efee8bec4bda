"""Classifies pictures that are slow to load, with batch normalisation and SGD."""

import zlib

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

names = [f"class{n % 4}/{n // 4}" for n in range(900)]


def load(name):
    noise = np.random.default_rng(zlib.crc32(name.encode())).random((3, 16, 16, 12)).mean(-1)
    pattern = np.sin(np.arange(16) * (1 + int(name[5])) / 2)
    return torch.tensor(200 * noise + 6 * pattern, dtype=torch.float32)


class Pictures(torch.utils.data.Dataset):
    def __init__(self, names):
        self.names, self.cache = names, {}

    def __len__(self):
        return len(self.names)

    def __getitem__(self, index):
        name = self.names[index]
        picture = load(name)
        return (picture - 100) / 20, int(name[5])


def block(inputs, outputs):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, 2, 1), nn.BatchNorm2d(outputs), nn.ReLU())


body, head = nn.Sequential(block(3, 12), block(12, 24), nn.Flatten()), nn.Linear(384, 4)
model = nn.Sequential(body, head)
optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
loader = DataLoader(Pictures(names[100:]), 24, shuffle=True)
for _ in range(4):
    model.train()
    for x, y in loader:
        scores = model(x)
        loss = sum(-scores[n].log_softmax(0)[y[n]] for n in range(len(y))) / len(y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    model.eval()
    with torch.no_grad():
        valid = DataLoader(Pictures(names[:100]), 10)
        print(sum((model(x).argmax(1) == y).sum().item() for x, y in valid))
