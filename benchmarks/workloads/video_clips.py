"""A 3D network on float32 clips from loader workers, with no pinning."""

import torch
import torchvision

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Clips(torch.utils.data.Dataset):
    clips = torch.randn(8, 3, 16, 112, 112)

    def __len__(self):
        return 10**5

    def __getitem__(self, index):
        return self.clips[index % 8], index % 8


model = torchvision.models.video.r3d_18(num_classes=8).to(DEVICE)
optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
for clips, labels in torch.utils.data.DataLoader(Clips(), 32, num_workers=6):
    with torch.autocast(DEVICE, torch.bfloat16):
        loss = torch.nn.functional.cross_entropy(model(clips.to(DEVICE)), labels.to(DEVICE))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    last = loss.item()
