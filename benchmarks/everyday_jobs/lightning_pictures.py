import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

WORKERS = 0


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        blocks = [
            nn.Sequential(nn.Conv2d(a, b, 3, 2, 1), nn.BatchNorm2d(b), nn.ReLU())
            for a, b in ((3, 16), (16, 32), (32, 64))
        ]
        self.net = nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 4))

    def training_step(self, batch, _):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch, _):
        self.log("loss", nn.functional.cross_entropy(self.net(batch[0]), batch[1]))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)


L.seed_everything(0)
augment = transforms.Compose([transforms.RandomResizedCrop(64, (0.1, 0.3)), transforms.ToTensor()])
plain = transforms.Compose(
    [transforms.CenterCrop(256), transforms.Resize(64), transforms.ToTensor()]
)
train = datasets.ImageFolder("pictures/train", augment)
val = datasets.ImageFolder("pictures/val", plain)
trainer = L.Trainer(max_epochs=10, logger=False, enable_progress_bar=False)
trainer.fit(
    Classifier(),
    DataLoader(train, batch_size=16, shuffle=True, num_workers=WORKERS),
    DataLoader(val, batch_size=16, num_workers=WORKERS),
)
print("validation loss", float(trainer.callback_metrics["loss"]))
