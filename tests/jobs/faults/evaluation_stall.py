import torch
from common import DEVICE, FIXED, batch, classifier, train_step
from torch.utils.data import DataLoader

held_out = DataLoader([torch.randn(256, 128) for _ in range(50)], batch_size=None)


@torch.no_grad()
def confidence(model):
    model.eval()
    best = [model(x.to(DEVICE)).max().item() for x in held_out]  # blame
    model.train()
    return max(best)


model, optimizer = classifier()
x, y = batch()
for step in range(1, 46):
    train_step(model, optimizer, x, y)
    if step % (45 if FIXED else 5) == 0:
        confidence(model)
