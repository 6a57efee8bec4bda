import random

import torch
from common import DEVICE, FIXED, update
from torch import nn
from torch.utils.data import DataLoader

rng = random.Random(0)
texts = [torch.randint(2, 900, (rng.randint(9, 15),)) for _ in range(16 * 30)]
PAD = 1


def collate(rows):
    width = max(map(len, rows)) if FIXED else 120
    padded = [nn.functional.pad(row, (0, width - len(row)), value=PAD) for row in rows]  # blame
    return torch.stack(padded)  # blame


wide = 8192 if DEVICE == "cuda" else 256
model = nn.Sequential(nn.Embedding(900, wide), nn.Linear(wide, wide), nn.GELU()).to(DEVICE)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for ids in DataLoader(texts, batch_size=16, collate_fn=collate):  # blame
    update(optimizer, model(ids.to(DEVICE)).square().mean())
