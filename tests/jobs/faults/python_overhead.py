from common import FIXED, batch, classifier, update
from torch import nn


def rarity(labels):
    score = 0
    for label in labels:
        score += sum(other * label % 7 for other in range(3000))  # blame
    return score


model, optimizer = classifier()
x, y = batch()
labels = y.tolist()
for _ in range(35):
    logits = model(x)
    scale = 1 if FIXED else 1 + 1e-9 * rarity(labels)
    update(optimizer, scale * nn.functional.cross_entropy(logits, y))
