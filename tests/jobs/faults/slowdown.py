from common import FIXED, batch, classifier, train_step

model, optimizer = classifier()
x, y = batch()
history = []
for _ in range(120):
    history += [train_step(model, optimizer, x, y).item()] * 60000
    del history[: -1 if FIXED else 0]
    mean = sum(history) / len(history)  # blame
