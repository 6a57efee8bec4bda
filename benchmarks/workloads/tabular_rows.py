"""A tabular network whose dataset reads one pandas row at a time, under a GradScaler."""

import numpy as np
import pandas as pd
import torch
from torch import nn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Rows(torch.utils.data.Dataset):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(200000, 41))).rename(columns=str)

    def __len__(self):
        return len(self.frame)

    def __getitem__(self, index):
        row = self.frame.iloc[index]
        return torch.tensor(row.drop("40").values, dtype=torch.float32), torch.tensor(
            row["0"] > 0
        ).float()


model = nn.Sequential(
    nn.Linear(40, 512),
    nn.BatchNorm1d(512),
    nn.ReLU(),
    nn.Linear(512, 512),
    nn.ReLU(),
    nn.Linear(512, 1),
).to(DEVICE)
optimizer, scaler = torch.optim.Adam(model.parameters()), torch.amp.GradScaler(DEVICE)
for _epoch in range(10):
    for x, y in torch.utils.data.DataLoader(Rows(), 256, shuffle=True):
        optimizer.zero_grad()
        with torch.autocast(DEVICE):
            loss = nn.functional.binary_cross_entropy_with_logits(
                model(x.to(DEVICE))[:, 0], y.to(DEVICE)
            )
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
