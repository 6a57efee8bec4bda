import time

import torch
from shared import FAULT, Clock
from torch import distributed, nn
from torch.distributed.fsdp import fully_shard

distributed.init_process_group("gloo")
mesh, clock = distributed.init_device_mesh("cpu", (2,)), Clock()
model = nn.Sequential(*(nn.Sequential(nn.Linear(256, 256), nn.ReLU()) for _ in range(2)))
for part in (*model, model):
    fully_shard(part, mesh=mesh)
optimizer, rows = torch.optim.SGD(model.parameters(), 0.001), torch.randn(16384, 256)


def read_batch():
    time.sleep(0.2 * (FAULT and distributed.get_rank() == 1))  # blame
    return rows


for _ in range(60):
    batch = read_batch()
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()
    clock.tick(2 * len(batch))
if not distributed.get_rank():
    clock.log()
distributed.destroy_process_group()
