from common import FIXED, batch, classifier, train_step

model, optimizer = classifier()
x, y = batch()
for _ in range(40):
    train_step(model, optimizer, x, y).item()
    total = sum(number for number in range(0 if FIXED else 800000))  # blame
