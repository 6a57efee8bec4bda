"""A classifier of pictures under Lightning, with SGD and a cosine, both counted in updates."""

import time

import data
import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

MAX_STEPS = 8000


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        features = [nn.Conv2d(1, 12, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()]
        self.layers = nn.Sequential(*features, nn.Linear(108, 48), nn.ReLU(), nn.Linear(48, 10))

    def training_step(self, batch):
        return nn.functional.cross_entropy(self.layers(batch[0]), batch[1])

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.003, momentum=0.9)
        cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, MAX_STEPS)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": cosine, "interval": "step"}}


lightning.seed_everything(data.SEED)
x, y, *valid = map(torch.tensor, data.pictures(40000))
model, quiet = Classifier(), {"logger": False, "enable_progress_bar": False}
trainer = lightning.Trainer(max_steps=MAX_STEPS, enable_checkpointing=False, **quiet)
began_s = time.perf_counter()
trainer.fit(model, DataLoader(TensorDataset(x, y), batch_size=10, shuffle=True))
data.report(began_s, lambda: model.training_step(valid).item())
