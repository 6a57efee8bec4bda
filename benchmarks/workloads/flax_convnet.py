"""A Flax convolutional network, fed by NumPy crops made in the training loop."""

import sys

import flax.linen as nn
import jax
import numpy as np
import optax


class Network(nn.Module):
    @nn.compact
    def __call__(self, x):
        for width in (128, 256, 512):
            x = nn.avg_pool(nn.relu(nn.Conv(width, (3, 3))(x)), (2, 2), (2, 2))
        return nn.Dense(10)(x.mean((1, 2)))


rng = np.random.default_rng(0)
pictures = rng.integers(0, 255, (4096, 72, 72, 3), dtype=np.uint8)


def batch():
    rows = rng.integers(0, len(pictures), 256)
    crops = [
        pictures[n, a : a + 64, b : b + 64] / 255
        for n, (a, b) in zip(rows, rng.integers(0, 8, (256, 2)), strict=True)
    ]
    return np.stack(crops).astype("float32"), rows % 10


model, optimizer = Network(), optax.adam(1e-3)
weights = jax.jit(model.init)(jax.random.key(0), batch()[0])
state = optimizer.init(weights)


@jax.jit
def step(weights, state, x, y):
    loss, gradients = jax.value_and_grad(
        lambda w: optax.softmax_cross_entropy_with_integer_labels(model.apply(w, x), y).mean()
    )(weights)
    updates, state = optimizer.update(gradients, state)
    return optax.apply_updates(weights, updates), state, loss


ready = jax.device_put(batch())
for _ in range(10**5):
    weights, state, loss = step(weights, state, *(ready if "--ready" in sys.argv else batch()))
    last = float(loss)
