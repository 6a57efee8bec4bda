"""What the planted Keras jobs share."""

import sys

import keras
import numpy as np

FIXED = "--fixed" in sys.argv
keras.utils.set_random_seed(0)
X, Y = np.random.rand(256, 128).astype("float32"), np.random.rand(256, 1).astype("float32")


def regressor(width=768, **options):
    hidden = [keras.layers.Dense(width, activation="relu") for _ in range(2)]
    model = keras.Sequential([keras.Input((128,)), *hidden, keras.layers.Dense(1)])
    model.compile("sgd", "mse", **options)
    return model


def batches():
    while True:
        yield X, Y
