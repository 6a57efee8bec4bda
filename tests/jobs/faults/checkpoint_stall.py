import torch
from common import FIXED, batch, classifier, train_step

model, optimizer = classifier()
state = {"model": model.state_dict(), "replay": [torch.zeros(64) for _ in range(2000)]}
x, y = batch()
for step in range(1, 41):
    train_step(model, optimizer, x, y)
    if step % (40 if FIXED else 2) == 0:
        torch.save(state, "last.pt")  # blame
