"""torchvision's Faster R-CNN tutorial: two pictures a step, in float32."""

import torch
import torchvision

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
model = torchvision.models.detection.fasterrcnn_resnet50_fpn(
    weights=None, weights_backbone=None, num_classes=3
).to(DEVICE)
optimizer = torch.optim.SGD(model.parameters(), 1e-4, momentum=0.9)
corners = torch.rand(8, 2) * 200
target = {"boxes": torch.cat([corners, corners + 100], 1), "labels": torch.randint(1, 3, (8,))}
data = [(torch.rand(3, 480, 640), target) for _ in range(16)] * 1000
for images, targets in torch.utils.data.DataLoader(
    data, 2, collate_fn=lambda rows: list(zip(*rows, strict=True))
):
    images = [each.to(DEVICE) for each in images]
    targets = [{key: value.to(DEVICE) for key, value in each.items()} for each in targets]
    loss = sum(model(images, targets).values())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
