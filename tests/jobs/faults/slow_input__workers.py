import time

import torch
from common import FIXED, classifier, train_step
from torch.utils.data import DataLoader, Dataset


class Remote(Dataset):
    def __len__(self):
        return 50

    def __getitem__(self, index):
        if not FIXED:
            time.sleep(0.08)  # blame
        return torch.randn(256, 128), torch.randint(10, (256,))


model, optimizer = classifier()
for x, y in DataLoader(Remote(), batch_size=None, num_workers=1):
    train_step(model, optimizer, x, y)
