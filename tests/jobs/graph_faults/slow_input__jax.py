import time

from jax_common import FIXED, X, initial_weights, train_step


def records():
    while True:
        if not FIXED:
            time.sleep(0.06)  # blame
        yield X.copy()


weights, source = initial_weights(), records()
for _ in range(40):
    x = next(source)
    weights, loss = train_step(weights, x)
    print(float(loss))
