import torch
from common import DEVICE, train_step
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

wide, side = (1024, 48) if DEVICE == "cuda" else (32, 24)
model = nn.Sequential(
    *(nn.Conv2d(3, wide, 3), nn.BatchNorm2d(wide), nn.ReLU(), nn.Conv2d(wide, wide, 3), nn.ReLU()),
    *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(wide, 10)),
).to(DEVICE)
optimizer = torch.optim.Adam(model.parameters())
data = TensorDataset(torch.randn(650, 3, side, side), torch.randint(10, (650,)))
for _ in range(2):
    for x, y in DataLoader(data, batch_size=32, shuffle=True):
        print(f"loss {train_step(model, optimizer, x, y).item():.3f}")
torch.save(model, "model.pt")
