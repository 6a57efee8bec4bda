"""A teacher runs without gradients on every step. That is training, not evaluation."""

import torch
from common import batch, classifier, update
from torch import nn

teacher, _ = classifier()
teacher.eval()
student, optimizer = classifier()
for _ in range(40):
    x, _ = batch()
    with torch.no_grad():
        target = teacher(x)
    update(optimizer, nn.functional.mse_loss(student(x), target))
