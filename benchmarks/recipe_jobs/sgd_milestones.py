"""A network for tables with batch normalisation and Nesterov's SGD, whose rate drops twice."""

import time

import data
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

BATCH_SIZE, BASE_RATE, EPOCHS = 16, 0.005, 8

torch.manual_seed(data.SEED)
x, y, valid_x, valid_y = map(torch.tensor, data.table(32000))
hidden = [n for width in (24, 64) for n in (nn.Linear(width, 64), nn.BatchNorm1d(64), nn.ReLU())]
model, criterion = nn.Sequential(*hidden, nn.Linear(64, 10)), nn.CrossEntropyLoss()
optimizer = torch.optim.SGD(model.parameters(), BASE_RATE, 0.9, weight_decay=1e-4, nesterov=True)
drops = torch.optim.lr_scheduler.MultiStepLR(optimizer, [4, 6], 0.2)
loader = DataLoader(TensorDataset(x, y), batch_size=BATCH_SIZE, shuffle=True, drop_last=True)
began_s = time.perf_counter()
for _ in range(EPOCHS):
    for rows, labels in loader:
        optimizer.zero_grad()
        criterion(model(rows), labels).backward()
        optimizer.step()
    drops.step()
data.report(began_s, lambda: criterion(model.eval()(valid_x), valid_y).item())
