from common import FIXED, batch, classifier, train_step

model, optimizer = classifier()
x, y = batch()
for _ in range(40):
    train_step(model, optimizer, x, y).item()
    total = sum(3**power % 7 for power in range(0 if FIXED else 4000))  # blame
