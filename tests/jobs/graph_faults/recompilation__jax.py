from jax_common import FIXED, X, initial_weights, train_step

weights = initial_weights()
for step in range(36):
    x = X if FIXED else X[: len(X) - step // 2]
    weights, loss = train_step(weights, x)  # blame
print(float(loss))
