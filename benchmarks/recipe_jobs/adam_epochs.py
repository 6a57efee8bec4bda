"""A recurrent model of bytes with Adam, counted in epochs, and set by flags."""

import argparse
import time

import data
import torch
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--batch-size", type=int, default=4)
parser.add_argument("--lr", type=float, default=0.001)
parser.add_argument("--epochs", type=int, default=3)
options = parser.parse_args()
torch.manual_seed(data.SEED)
train, valid = map(torch.tensor, data.text_windows(9000, 13))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.cell = nn.Embedding(128, 24), nn.GRUCell(24, 64)
        self.head = nn.Linear(64, 128)

    def forward(self, rows):
        states = [None]
        for column in self.embed(rows[:, :-1]).unbind(1):
            states.append(self.cell(column, states[-1]))
        scores = self.head(torch.stack(states[1:], 1))
        return nn.functional.cross_entropy(scores.flatten(0, 1), rows[:, 1:].flatten())


model = Model()
optimizer = torch.optim.Adam(model.parameters(), lr=options.lr)
loader = torch.utils.data.DataLoader(train, batch_size=options.batch_size, shuffle=True)
began_s = time.perf_counter()
for _ in range(options.epochs):
    for rows in loader:
        optimizer.zero_grad()
        model(rows).backward()
        optimizer.step()
data.report(began_s, lambda: model(valid).item())
