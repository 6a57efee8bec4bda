import torch
from common import DEVICE, FIXED, batch, update
from torch import nn

model = nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 10)).to(DEVICE)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(40):
    x, y = batch(128, 32)
    logits = model(x) if FIXED else torch.stack([model(row) for row in x])  # blame
    update(optimizer, nn.functional.cross_entropy(logits, y))
