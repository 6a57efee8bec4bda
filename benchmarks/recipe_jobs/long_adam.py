"""A run too long for a tuning to see much of, with Adam at a rate that is set by hand."""

import time

import data
import torch
from torch import nn

settings = {"batch": 4, "peak": 0.0005, "updates": 70000}
torch.manual_seed(data.SEED)
train, valid = map(torch.tensor, data.text_windows(28000, 9))
layers = [nn.Conv1d(12, 32, 2), nn.ReLU(), nn.Conv1d(32, 32, 2), nn.ReLU(), nn.Conv1d(32, 128, 1)]
embed, body = model = nn.ModuleList([nn.Embedding(128, 12), nn.Sequential(*layers)])
optimizer = torch.optim.Adam(model.parameters(), settings["peak"])
loader = torch.utils.data.DataLoader(train, settings["batch"], shuffle=True)


def loss_of(rows):
    return nn.functional.cross_entropy(body(embed(rows[:, :-1]).transpose(1, 2)), rows[:, 3:])


def train_to_the_end():
    update = 0
    while True:
        for rows in loader:
            optimizer.param_groups[0]["lr"] = settings["peak"] * (1 - update / settings["updates"])
            optimizer.zero_grad()
            loss_of(rows).backward()
            optimizer.step()
            update += 1
            if update == settings["updates"]:
                return


began_s = time.perf_counter()
train_to_the_end()
data.report(began_s, lambda: loss_of(valid).item())
