"""Classifies padded sentences with one layer of attention, AdamW and a warm-up."""

import torch
from torch import nn
from torch.utils.data import DataLoader

lengths = torch.randint(4, 20, (1200,)).tolist()
sentences = [torch.randint(1, 50, (each,)) for each in lengths]
rows = [(ids, int((ids < 25).float().mean() > 0.5)) for ids in sentences]


def collate(batch):
    width = 48
    ids = torch.stack([nn.functional.pad(each, (0, width - len(each))) for each, _ in batch])
    return ids, torch.tensor([label for _, label in batch])


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.project = nn.Embedding(50, 32), nn.Linear(32, 96)
        self.norm, self.drop, self.head = nn.LayerNorm(32), nn.Dropout(0.1), nn.Linear(32, 2)

    def forward(self, ids):
        x, real = self.embed(ids), ids > 0
        query, key, value = self.project(x).chunk(3, -1)
        seen = real[:, None]
        scores = (query @ key.transpose(1, 2) / 32**0.5).masked_fill(~seen, -torch.inf)
        x = self.norm(x + scores.softmax(-1) @ value)
        pooled = (x * real[..., None]).sum(1) / real.sum(1, keepdim=True)
        return self.head(self.drop(pooled))


model = Model()
optimizer = torch.optim.AdamW(model.parameters(), 3e-3, weight_decay=0.1)
warm_up = torch.optim.lr_scheduler.LinearLR(optimizer, 0.01, total_iters=40)
loader = DataLoader(rows[200:], 16, shuffle=True, collate_fn=collate)
for _ in range(4):
    model.train()
    for ids, labels in loader:
        loss = nn.functional.cross_entropy(model(ids), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        warm_up.step()
    model.eval()
    with torch.no_grad():
        valid = DataLoader(rows[:200], 20, collate_fn=collate)
        print(sum((model(ids).argmax(1) == labels).sum().item() for ids, labels in valid))
