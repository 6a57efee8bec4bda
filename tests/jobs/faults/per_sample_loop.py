import torch
from common import DEVICE, FIXED, update
from torch import nn
from torch.utils.data import DataLoader

embedding, head = nn.Embedding(500, 64).to(DEVICE), nn.Linear(64, 4).to(DEVICE)
optimizer = torch.optim.SGD([*embedding.parameters(), *head.parameters()], lr=0.1)
data = [(torch.randint(500, (12,)), index % 4) for index in range(32 * 35)]
for ids, labels in DataLoader(data, batch_size=32):
    ids = ids.to(DEVICE)
    if FIXED:
        pooled = embedding(ids).mean(1)
    else:
        rows = []
        for sentence in ids:
            vectors = [embedding(token) for token in sentence]  # blame
            rows.append(torch.stack(vectors).mean(0))
        pooled = torch.stack(rows)
    update(optimizer, nn.functional.cross_entropy(head(pooled), labels.to(DEVICE)))
