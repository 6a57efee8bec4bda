"""What the planted JAX jobs share."""

import sys

import jax
import jax.numpy as jnp
import numpy as np

FIXED = "--fixed" in sys.argv
WIDTH = 768 if jax.default_backend() == "cpu" else 8192
X = np.random.default_rng(0).random((256 if WIDTH < 1000 else 2048, 128), dtype="float32")


def initial_weights():
    return [jnp.full(shape, 0.001) for shape in ((128, WIDTH), (WIDTH, WIDTH), (WIDTH, 10))]


def loss_of(weights, x):
    for layer in weights:
        x = jnp.tanh(x @ layer)
    return jnp.square(x - 0.5).mean()


@jax.jit
def train_step(weights, x):
    loss, gradients = jax.value_and_grad(loss_of)(weights, x)
    return [layer - 0.01 * change for layer, change in zip(weights, gradients, strict=True)], loss
