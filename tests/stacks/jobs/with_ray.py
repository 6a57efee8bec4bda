import os
import time
from pathlib import Path

import ray.train.torch
import shared
import torch
from torch import nn


class Rows(torch.utils.data.Dataset):
    latency_s = 0.001 * shared.FAULT

    def __len__(self):
        return 128 * 60

    def __getitem__(self, index):
        if self.latency_s:
            time.sleep(self.latency_s)  # blame
        return torch.full((8, 256), index / 1e4)


def train():
    model = nn.Sequential(nn.Linear(256, 1024), nn.ReLU(), nn.Linear(1024, 512), nn.Linear(512, 1))
    model, clock = ray.train.torch.prepare_model(model), shared.Clock()
    loader = ray.train.torch.prepare_data_loader(torch.utils.data.DataLoader(Rows(), 128))
    optimizer = torch.optim.SGD(model.parameters(), 0.001)
    for _ in range(2):
        for batch in loader:
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
            clock.tick(len(batch))
    clock.log()


ray.cloudpickle.register_pickle_by_value(shared)
# Without this file, Ray asks the clouds' metadata services where it runs.
assert Path("~/ray_bootstrap_config.yaml").expanduser().exists()
ray.init("local", num_cpus=2, include_dashboard=False, object_store_memory=10**8)
storage = ray.train.RunConfig(storage_path=os.path.abspath("out"))
scaling = ray.train.ScalingConfig(num_workers=1)
ray.train.torch.TorchTrainer(train, scaling_config=scaling, run_config=storage).fit()
ray.shutdown()
