import torch
from common import FIXED, batch, classifier, train_step

model, optimizer = classifier()
x, y = batch()
for _ in range(40):
    scratch = [torch.empty(2**23, device="cuda") for _ in range(64)]  # blame
    train_step(model, optimizer, x, y)
    del scratch
    if not FIXED:
        torch.cuda.empty_cache()  # blame
