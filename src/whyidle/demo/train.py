"""Learns which of four made-up languages a text is in, from hashed character trigrams.

Like many real scripts it works out each text's features anew in every epoch. --cache does it once.
"""

import argparse
import random
import zlib

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

LANGUAGES = 4
BUCKETS = 2048
Example = tuple[torch.Tensor, int]


def make_texts(count: int) -> list[tuple[str, int]]:
    rng = random.Random(0)
    syllables = [consonant + vowel for consonant in "bdfgklmnprstvz" for vowel in "aeiou"]
    habits = [[rng.uniform(0.5, 1.5) for _ in syllables] for _ in range(LANGUAGES)]
    return [
        ("".join(rng.choices(syllables, habits[index % LANGUAGES], k=1200)), index % LANGUAGES)
        for index in range(count)
    ]


class Trigrams(Dataset[Example]):
    def __init__(self, texts: list[tuple[str, int]]) -> None:
        self.texts = texts

    def __len__(self) -> int:
        return len(self.texts)

    def __getitem__(self, index: int) -> Example:
        text, language = self.texts[index]
        counts = [0.0] * BUCKETS
        for start in range(len(text) - 2):
            counts[zlib.crc32(text[start : start + 3].encode()) % BUCKETS] += 1
        return torch.tensor(counts).log1p(), language


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cache", action="store_true")
    parser.add_argument("--epochs", type=int, default=3)
    options = parser.parse_args()
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    data: Trigrams | list[Example] = Trigrams(make_texts(1280))
    if options.cache:
        data = [data[index] for index in range(len(data))]
    loader: DataLoader[Example] = DataLoader(data, batch_size=64, shuffle=True)  # type: ignore[arg-type]
    model = nn.Sequential(nn.Linear(BUCKETS, 1024), nn.ReLU(), nn.Linear(1024, LANGUAGES))
    optimizer = torch.optim.Adam(model.to(device).parameters(), lr=3e-4)
    for epoch in range(1, options.epochs + 1):
        for features, languages in loader:
            loss = nn.functional.cross_entropy(model(features.to(device)), languages.to(device))
            optimizer.zero_grad()
            loss.backward()  # type: ignore[no-untyped-call]
            optimizer.step()
        print(f"epoch {epoch}: loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
