import os

import torch
from common import FIXED, classifier, train_step
from torch.utils.data import DataLoader, Dataset


class Computed(Dataset):
    def __len__(self):
        return 40

    def __getitem__(self, index):
        total = sum(range(0 if FIXED else 4 * 10**6))  # blame
        return torch.full((256, 128), 1 / (1 + total)), torch.zeros(256).long()


def pin(_worker):
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})


model, optimizer = classifier()
for x, y in DataLoader(Computed(), None, num_workers=2, worker_init_fn=None if FIXED else pin):
    train_step(model, optimizer, x, y)
