import time

import hydra
import lightning
import torch
from shared import Clock
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Pictures(Dataset):
    def __init__(self, count, latency_s):
        self.pixels, self.latency_s = torch.randn(count, 3, 32, 32), latency_s

    def __len__(self):
        return len(self.pixels)

    def __getitem__(self, index):
        if self.latency_s:
            time.sleep(self.latency_s)  # blame
        return self.pixels[index], index % 2


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        layers = nn.Conv2d(3, 48, 3), nn.ReLU(), nn.Conv2d(48, 48, 3), nn.AdaptiveAvgPool2d(1)
        self.net, self.clock = nn.Sequential(*layers, nn.Flatten(), nn.Linear(48, 2)), Clock()

    def training_step(self, batch):
        self.clock.tick(len(batch[1]))
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("loss", nn.functional.cross_entropy(self.net(batch[0]), batch[1]))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


@hydra.main(config_path=None, version_base=None)
def main(config):
    model = Classifier()
    loaders = [
        DataLoader(Pictures(count, latency_s), config.batch_size, num_workers=config.workers)
        for count, latency_s in ((1280, config.latency_s), (128, config.validation_latency_s))
    ]
    lightning.Trainer(max_epochs=6, enable_checkpointing=False).fit(model, *loaders)
    model.clock.log()


main()
