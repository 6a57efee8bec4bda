import torch
from common import FIXED, batch, classifier, update
from torch import nn

torch._dynamo.config.recompile_limit = 64
model, optimizer = classifier()
model = torch.compile(model, backend="aot_eager", dynamic=False)
for step in range(36):
    x, y = batch(256 if FIXED else 256 + step // 3)
    logits = model(x)  # blame
    update(optimizer, nn.functional.cross_entropy(logits, y))
