import torch
from accelerate import Accelerator
from shared import FAULT, Clock
from torch import nn

accelerator, clock = Accelerator(cpu=True, gradient_accumulation_steps=2), Clock()
model = nn.Sequential(nn.Linear(256, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.Linear(1024, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.001)
loader = torch.utils.data.DataLoader(torch.randn(256 * 80, 256), 256)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
for _ in range(4):
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(batch).square().mean())
            optimizer.step()
            optimizer.zero_grad()
        if FAULT:
            checksum = sum(abs(value) for row in batch.tolist() * 6 for value in row)  # blame
        if accelerator.sync_gradients:
            clock.tick(2 * len(batch))
clock.log()
