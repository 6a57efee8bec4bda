import json

from common import FIXED, batch, classifier, train_step

model, optimizer = classifier()
x, y = batch()
for step in range(1, 101):
    loss = train_step(model, optimizer, x, y)
    # Rare, and never inside the profiler's window.
    if step % 25 == 0:
        weights = [] if FIXED else model[2].weight[:512, :768].tolist()
        with open("metrics.json", "w") as file:
            json.dump({"loss": loss.item(), "weights": weights}, file, indent=1)  # blame
