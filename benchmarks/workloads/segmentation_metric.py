"""A small U-Net in bf16, whose Dice score is computed with NumPy after every step."""

import sys

import numpy as np
import torch
from torch import nn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def block(inputs, outputs):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1),
        nn.BatchNorm2d(outputs),
        nn.ReLU(),
        nn.Conv2d(outputs, outputs, 3, padding=1),
        nn.ReLU(),
    )


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.middle, self.up, self.head = (
            block(3, 64),
            block(64, 128),
            block(192, 64),
            nn.Conv2d(64, 4, 1),
        )

    def forward(self, x):
        skip = self.down(x)
        deep = nn.functional.interpolate(
            self.middle(nn.functional.max_pool2d(skip, 2)), scale_factor=2
        )
        return self.head(self.up(torch.cat([skip, deep], 1)))


def dice(logits, mask):
    guess = logits.detach().float().cpu().numpy().argmax(1)
    truth = mask.cpu().numpy()
    return np.mean(
        [
            2 * ((guess == c) & (truth == c)).sum() / ((guess == c).sum() + (truth == c).sum() + 1)
            for c in range(4)
        ]
    )


model = UNet().to(DEVICE)
optimizer = torch.optim.Adam(model.parameters(), 1e-3)
images, masks = (
    torch.randn(64, 3, 256, 256, device=DEVICE),
    torch.randint(4, (64, 256, 256), device=DEVICE),
)
for step in range(10**5):
    rows = slice(step % 4 * 16, step % 4 * 16 + 16)
    with torch.autocast(DEVICE, torch.bfloat16):
        logits = model(images[rows])
        loss = nn.functional.cross_entropy(logits, masks[rows])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if "--no-metric" not in sys.argv:
        score = dice(logits, masks[rows])
