from pathlib import Path

import timm
import torch
from shared import FAULT, Clock, pictures
from timm.data import create_dataset, create_loader
from timm.optim import create_optimizer_v2

for label in "ab":
    pictures(Path("pictures", label), 320, 48)
model, clock = timm.create_model("resnet10t", num_classes=2), Clock()
optimizer = create_optimizer_v2(model, "sgd", lr=0.01)
options = {"is_training": True, "use_prefetcher": False, "num_workers": 1}
loader = create_loader(create_dataset("", "pictures"), 48, 16, **options)
for _ in range(4):
    for step, (images, labels) in enumerate(loader):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
        clock.tick(len(labels))
        if FAULT and step % 2:
            torch.save((model.state_dict(), torch.ones(2 * 10**7)), "last.pt")  # blame
clock.log()
