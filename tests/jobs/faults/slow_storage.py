import os
import subprocess
import sys

import torch
from common import FIXED, classifier, train_step
from torch.utils.data import DataLoader, Dataset

# A file server with a long latency: it answers each request byte with one block.
SERVER = """
import os, sys, time
while os.read(0, 1):
    time.sleep(float(sys.argv[1]))
    os.write(1, bytes(range(128)))
"""
server = subprocess.Popen(
    [sys.executable, "-I", "-c", SERVER, "0" if FIXED else "0.06"],
    stdin=subprocess.PIPE,
    stdout=subprocess.PIPE,
)


class Shards(Dataset):
    def __len__(self):
        return 40

    def __getitem__(self, index):
        os.write(server.stdin.fileno(), b"?")
        block = server.stdout.read(128)  # blame
        return torch.tensor(list(block)).expand(256, 128) / 128, torch.full((256,), index % 10)


model, optimizer = classifier()
for x, y in DataLoader(Shards(), batch_size=None):
    train_step(model, optimizer, x, y)
server.communicate()
