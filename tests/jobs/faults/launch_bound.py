import torch
from common import DEVICE, FIXED, update
from torch import nn

# As many time steps as samples, so that only the shapes tell this from a loop over samples.
batch, length, width = (8192 if DEVICE == "cuda" else 512, 16, 16) if FIXED else (16, 16, 8)
width *= (64 if DEVICE == "cuda" else 12) if FIXED else 1
cell = nn.GRUCell(width, width).to(DEVICE)
optimizer = torch.optim.SGD(cell.parameters(), lr=0.01)
x = torch.randn(batch, length, width, device=DEVICE)
for _ in range(30 if FIXED else 100):
    state = None
    for position in range(length):
        state = cell(x[:, position], state)  # blame
    update(optimizer, state.square().mean())
