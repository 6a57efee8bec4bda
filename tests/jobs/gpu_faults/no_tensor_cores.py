import torch
from common import FIXED, batch, classifier, update
from torch import nn

model, optimizer = classifier()
x, y = batch(8192)
for _ in range(40):
    with torch.autocast("cuda", torch.float16, enabled=FIXED):
        loss = nn.functional.cross_entropy(model(x), y)  # blame
    update(optimizer, loss)
