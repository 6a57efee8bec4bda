"""Writes a multi-label corpus in fastText's format, and a small file of word vectors."""

import os
import random
import string

import numpy as np
from gensim.models import KeyedVectors

LABELS, VOCABULARY, VECTOR_SIZE = 100, 5000, 300
SENTENCES = {"train": 1280, "dev": 64, "test": 64}  # 40 steps, at a batch of 32.

rng = random.Random(0)
words = sorted(
    {"".join(rng.choices(string.ascii_lowercase, k=rng.randint(3, 9))) for _ in range(VOCABULARY)}
)
rng.shuffle(words)
zipf = [1 / rank for rank in range(1, len(words) + 1)]
os.makedirs("data", exist_ok=True)
for name, count in SENTENCES.items():
    with open(f"data/{name}.txt", "w") as file:
        for _ in range(count):
            labels = rng.sample(range(LABELS), rng.randint(1, 4))
            text = rng.choices(words, zipf, k=rng.randint(20, 80)) + [words[50 + n] for n in labels]
            print(*(f"__label__t{n}" for n in labels), " ".join(text) + ".", file=file)
vectors = KeyedVectors(VECTOR_SIZE)
values = np.random.default_rng(0).normal(size=(len(words), VECTOR_SIZE))
vectors.add_vectors(words, values.astype("float32"))
vectors.save("data/vectors.gensim")
