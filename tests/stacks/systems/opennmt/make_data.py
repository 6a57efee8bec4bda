"""Writes parallel text shaped like Multi30k: about 13 tokens a sentence, drawn by Zipf's law."""

import itertools
import os
import random

VOCABULARY = 10000

rng = random.Random(0)
weights = list(itertools.accumulate(1 / rank for rank in range(1, VOCABULARY + 1)))
os.makedirs("data", exist_ok=True)
for name, count in (("train", 29000), ("valid", 200)):
    with open(f"data/{name}.src", "w") as source, open(f"data/{name}.tgt", "w") as target:
        for _ in range(count):
            length = max(3, int(rng.gauss(13, 4)))
            tokens = rng.choices(range(VOCABULARY), cum_weights=weights, k=length)
            print(*(f"s{each}" for each in tokens), file=source)
            print(*(f"t{each}" for each in reversed(tokens)), file=target)
