import torch
from common import DEVICE, FIXED, WIDTH
from torch import nn

layers = [nn.Sequential(nn.Linear(WIDTH // 6, WIDTH // 6), nn.GELU()) for _ in range(24)]
model = nn.Sequential(*layers).to(DEVICE).eval()
size = 2048 if FIXED else 1
rows = torch.randn(size, WIDTH // 6, device=DEVICE)
with torch.no_grad():
    for _ in range(40 if FIXED else 400):
        vectors = model(rows)  # blame
