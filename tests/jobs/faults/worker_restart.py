import time

import torch
from common import FIXED, classifier, train_step
from torch.utils.data import DataLoader


def open_index(_worker):
    time.sleep(0.3)


batches = [(torch.randn(256, 128), torch.randint(10, (256,))) for _ in range(6)]
options = {"num_workers": 1, "worker_init_fn": open_index, "persistent_workers": FIXED}
loader = DataLoader(batches, batch_size=None, **options)
model, optimizer = classifier()
for _ in range(8):
    for x, y in loader:  # blame
        train_step(model, optimizer, x, y)
