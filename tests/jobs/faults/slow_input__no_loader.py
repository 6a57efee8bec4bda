import json

import torch
from common import FIXED, classifier, train_step

records = [json.dumps([0.25] * 1200)] * 256
features, labels = torch.randn(256, 128), torch.randint(10, (256,))


def parsed():
    while True:
        if FIXED:
            yield features, labels
            continue
        rows = [json.loads(record)[:128] for record in records]  # blame
        yield torch.tensor(rows), labels


model, optimizer = classifier()
source = parsed()
for _ in range(35):
    x, y = next(source)
    train_step(model, optimizer, x, y)
