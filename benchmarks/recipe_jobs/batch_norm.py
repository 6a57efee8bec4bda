"""A convolutional network with batch normalisation, SGD and one cycle over its epochs."""

import time

import data
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def block(channels_in, channels_out, stride):
    convolution = nn.Conv2d(channels_in, channels_out, 3, stride, 1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(channels_out), nn.ReLU())


def main(batch_size=8, rate=0.01, epochs=3):
    torch.manual_seed(data.SEED)
    x, y, valid_x, valid_y = map(torch.tensor, data.pictures(24000))
    layers = [block(1, 8, 1), block(8, 16, 2), block(16, 32, 2), nn.Flatten(), nn.Linear(128, 10)]
    model, loader = nn.Sequential(*layers), DataLoader(TensorDataset(x, y), batch_size, True)
    optimizer = torch.optim.SGD(model.parameters(), rate, momentum=0.9, weight_decay=5e-4)
    cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, epochs * len(loader))
    began_s = time.perf_counter()
    for _ in range(epochs):
        for images, labels in loader:
            model.train()
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
            cycle.step()
    data.report(began_s, lambda: nn.functional.cross_entropy(model.eval()(valid_x), valid_y).item())


main()
