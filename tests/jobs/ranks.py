"""ranks.py FAULT [spawn|fork]: training over gloo, with one rank or another held up."""

import gc
import os
import signal
import sys
import time

import torch
from torch import distributed, nn
from torch.utils.data import DataLoader, Dataset

FAULT = sys.argv[1]


class Rows(Dataset):
    def __len__(self):
        return 40

    def __getitem__(self, index):
        rank = distributed.get_rank()
        if FAULT == "input" and rank == 1:
            time.sleep(0.06)  # blame
        if FAULT == "killed" and rank == 1 and index == 30:
            os.kill(os.getpid(), signal.SIGKILL)
        if FAULT == "uneven":
            # A rank has the large batches for longer than the profiled window lasts.
            return torch.randn((4096 if index // 20 == rank else 768) + 8 * index, 384)
        return torch.randn(768, 384)


def train(rank=-1):
    torch.set_num_threads(1)
    meeting = {"init_method": f"file://{os.getcwd()}/meeting", "world_size": 2} if rank >= 0 else {}
    distributed.init_process_group("gloo", rank=rank, **meeting)
    model = nn.Sequential(nn.Linear(384, 384), nn.ReLU(), nn.Linear(384, 384))
    model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step, x in enumerate(DataLoader(Rows(), batch_size=None)):
        if FAULT == "gc" and step % 8 == 4 * distributed.get_rank():
            gc.collect()  # blame
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
    # torch deadlocks if it frees the model while gloo's thread still holds the last reduction.
    time.sleep(0.3)
    del model
    distributed.destroy_process_group()


if __name__ == "__main__":
    if sys.argv[2:]:
        torch.multiprocessing.start_processes(train, nprocs=2, start_method=sys.argv[2])
    else:
        train()
