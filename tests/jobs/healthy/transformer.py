import torch
from common import DEVICE, update
from torch import nn
from torch.utils.data import DataLoader

wide = 4096 if DEVICE == "cuda" else 128
layer = nn.TransformerEncoderLayer(wide, 4, 4 * wide, dropout=0, batch_first=True)
model = nn.Sequential(
    nn.Embedding(500, wide), nn.TransformerEncoder(layer, 2), nn.Linear(wide, 500)
)
optimizer = torch.optim.AdamW(model.to(DEVICE).parameters())
for ids in DataLoader(torch.randint(500, (16 * 30, 48)), batch_size=16):
    ids = ids.to(DEVICE)
    update(optimizer, nn.functional.cross_entropy(model(ids).flatten(0, 1), ids.flatten()))
