"""A Lightning ResNet-18 on CIFAR-sized pictures, augmented with PIL in the training process."""

import lightning as L
import numpy as np
import torch
import torchmetrics
import torchvision
from PIL import Image
from torchvision import transforms as T

AUGMENT = T.Compose(
    [
        T.RandomCrop(32, padding=4),
        T.RandomHorizontalFlip(),
        T.ColorJitter(0.2, 0.2),
        T.ToTensor(),
        T.Normalize(0.5, 0.25),
    ]
)


class Pictures(torch.utils.data.Dataset):
    pixels = np.random.default_rng(0).integers(0, 255, (50000, 32, 32, 3), dtype=np.uint8)

    def __len__(self):
        return len(self.pixels)

    def __getitem__(self, index):
        return AUGMENT(Image.fromarray(self.pixels[index])), index % 10


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torchvision.models.resnet18(num_classes=10)
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=10)

    def training_step(self, batch, _):
        logits = self.net(batch[0])
        loss = torch.nn.functional.cross_entropy(logits, batch[1])
        self.log_dict({"loss": loss, "accuracy": self.accuracy(logits, batch[1])}, prog_bar=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05, momentum=0.9)


L.Trainer(max_epochs=20, enable_checkpointing=False, logger=False).fit(
    Classifier(), torch.utils.data.DataLoader(Pictures(), 128, shuffle=True)
)
