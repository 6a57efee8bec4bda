import time

import torch
from common import DEVICE, FIXED, batch, classifier, train_step
from torch.utils.data import DataLoader, Dataset


class Remote(Dataset):
    def __len__(self):
        return 64

    def __getitem__(self, index):
        if not FIXED:
            time.sleep(0.008)  # blame
        return torch.zeros(128)


model, optimizer = classifier()
x, y = batch()
for step in range(1, 60):
    train_step(model, optimizer, x, y)
    if step % (50 if FIXED else 12) == 0:
        with torch.no_grad():
            scores = [model(rows.to(DEVICE)) for rows in DataLoader(Remote(), 32)]
