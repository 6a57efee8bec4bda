"""Writes that many lines of made-up words. Each character becomes a training sample."""

import os
import random
import sys

rng = random.Random(0)
words = ["".join(rng.choices("etaoinshrdlucmfwyp", k=rng.randint(2, 8))) for _ in range(500)]
os.makedirs("data", exist_ok=True)
with open("data/text.txt", "w") as file:
    for _ in range(int(sys.argv[1])):
        file.write(" ".join(rng.choices(words, k=10)) + ".\n")
