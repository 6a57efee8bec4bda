import time

import keras
import numpy as np

keras.utils.set_random_seed(0)
draw = np.random.default_rng(0)
x = draw.normal(size=(60_000, 30)).astype("float32")
score = np.tanh(x @ draw.normal(size=(30, 12)) / 3) @ draw.normal(size=12) + x[:, 0] * x[:, 1]
y = (score + draw.normal(size=len(x)) > 0).astype("float32")
model = keras.Sequential(
    [
        keras.Input((30,)),
        keras.layers.Dense(128, "relu"),
        keras.layers.Dropout(0.2),
        keras.layers.Dense(64, "relu"),
        keras.layers.Dense(1, "sigmoid"),
    ]
)
model.compile(keras.optimizers.Adam(1e-3), "binary_crossentropy", metrics=["accuracy"])
began_s = time.perf_counter()
history = model.fit(x, y, batch_size=32, epochs=12, validation_split=0.1, verbose=2).history
print("trained in", time.perf_counter() - began_s)
print("validation loss", history["val_loss"][-1])
