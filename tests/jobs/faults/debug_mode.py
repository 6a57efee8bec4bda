import torch
from common import DEVICE, FIXED, batch, train_step
from torch import nn

torch.autograd.set_detect_anomaly(not FIXED)  # blame
model = nn.Sequential(*(nn.Linear(128, 128) for _ in range(20))).to(DEVICE)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
x, y = batch()
for _ in range(40):
    train_step(model, optimizer, x, y)
