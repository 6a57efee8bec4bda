import torch
from common import FIXED, update
from torch import nn

model = nn.Linear(4096, 256).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
data = torch.randn(16384, 4096, pin_memory=FIXED)
for _ in range(40):
    x = data.to("cuda", non_blocking=True)  # blame
    update(optimizer, model(x).square().mean())
