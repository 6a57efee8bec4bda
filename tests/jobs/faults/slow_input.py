import math

import torch
from common import FIXED, classifier, train_step
from torch.utils.data import DataLoader, Dataset


class Signals(Dataset):
    rows = torch.randn(64 * 40, 128)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        if FIXED:
            return self.rows[index], index % 10
        gain = sum(math.sin(k) for k in range(8000))  # blame
        return self.rows[index] * gain, index % 10


model, optimizer = classifier()
loader = DataLoader(Signals(), batch_size=64)
# On a slow host, stacking the samples alone would keep a GPU waiting.
for x, y in list(loader) if FIXED else loader:
    train_step(model, optimizer, x, y)
