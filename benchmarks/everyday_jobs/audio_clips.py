import glob
import os
import random

import soundfile
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Clips(Dataset):
    def __init__(self, paths):
        self.paths, self.window = paths, torch.hann_window(512)

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        wave, rate = soundfile.read(self.paths[index], dtype="float32")
        start = random.randrange(len(wave) - rate)
        second = torch.from_numpy(wave[start : start + rate])
        spectrum = torch.stft(second, 512, 256, window=self.window, return_complex=True)
        return spectrum.abs().log1p(), int(os.path.basename(self.paths[index])[0])


random.seed(0)
torch.manual_seed(0)
paths = sorted(glob.glob("sounds/*.flac"))
train = DataLoader(Clips([each for n, each in enumerate(paths) if n % 6]), 16, shuffle=True)
val = DataLoader(Clips(paths[::6]), 16)
layers = [nn.Conv1d(257, 64, 3), nn.ReLU(), nn.Conv1d(64, 64, 3), nn.AdaptiveAvgPool1d(1)]
model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(64, 6))
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-4)
for _ in range(12):
    for x, y in train:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    with torch.no_grad():
        losses = [nn.functional.cross_entropy(model(x), y).item() for x, y in val]
    print("validation loss", sum(losses) / len(losses))
