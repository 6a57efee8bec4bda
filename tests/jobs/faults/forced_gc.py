import gc

from common import FIXED, batch, classifier, train_step

model, optimizer = classifier()
x, y = batch()
for _ in range(30):
    train_step(model, optimizer, x, y)
    if not FIXED:
        gc.collect()  # blame
