"""A convolutional model of bytes under Lightning, with two groups of rates that step each epoch."""

import time

import data
import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader


class NextByte(lightning.LightningModule):
    def __init__(self, rate):
        super().__init__()
        self.rate, self.embed = rate, nn.Embedding(128, 16)
        self.body = nn.Sequential(nn.Conv1d(16, 64, 4), nn.GELU(), nn.Conv1d(64, 128, 1))

    def forward(self, rows):
        scores = self.body(self.embed(rows[:, :-1]).transpose(1, 2))
        return nn.functional.cross_entropy(scores, rows[:, 4:])

    def training_step(self, rows):
        return self(rows)

    def configure_optimizers(self):
        groups = [
            {"params": self.embed.parameters(), "lr": 3 * self.rate},
            {"params": self.body.parameters()},
        ]
        optimizer = torch.optim.AdamW(groups, lr=self.rate)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.6)]


lightning.seed_everything(data.SEED)
train, valid = map(torch.tensor, data.text_windows(14000, 14))
model, quiet = NextByte(rate=0.001), {"logger": False, "enable_progress_bar": False}
trainer = lightning.Trainer(max_epochs=3, enable_checkpointing=False, **quiet)
began_s = time.perf_counter()
trainer.fit(model, DataLoader(train, batch_size=6, shuffle=True))
data.report(began_s, lambda: model(valid).item())
