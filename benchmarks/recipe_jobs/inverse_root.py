"""A transformer with dropout and AdamW, whose rate warms up and then falls with the updates."""

import time
from dataclasses import dataclass

import data
import torch
from torch import nn


@dataclass
class Config:
    batch_size: int = 6
    peak_rate: float = 0.002
    warm_up: int = 400
    total_steps: int = 8000


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.place = nn.Embedding(128, 32), nn.Parameter(torch.randn(8, 32))
        self.layer = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True, norm_first=True)
        self.head, self.mask = nn.Linear(32, 128), nn.Transformer.generate_square_subsequent_mask(8)

    def forward(self, rows):
        scores = self.head(self.layer(self.embed(rows[:, :-1]) + self.place, self.mask))
        return nn.functional.cross_entropy(scores.transpose(1, 2), rows[:, 1:])


def fit(model, rows, config):
    optimizer = torch.optim.AdamW(model.parameters(), lr=config.peak_rate)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda n: min((n + 1) / config.warm_up, (config.warm_up / (n + 1)) ** 0.5)
    )
    loader, step = torch.utils.data.DataLoader(rows, config.batch_size, shuffle=True), 0
    while step < config.total_steps:
        for batch in loader:
            model(batch).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            step += 1
            if step >= config.total_steps:
                break


torch.manual_seed(data.SEED)
train, valid = map(torch.tensor, data.text_windows(24000, 9))
model = Model()
torch.optim.SGD(model.parameters())  # The first optimizer imports much, which is not training.
began_s = time.perf_counter()
fit(model, train, Config())
data.report(began_s, lambda: model.eval()(valid).item())
