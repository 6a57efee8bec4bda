"""textgenrnn's shape in Keras 3: two LSTMs over 40 characters, at a batch of 128."""

import keras
import numpy as np

text = np.random.default_rng(0).integers(1, 90, 300000)
windows = np.lib.stride_tricks.sliding_window_view(text, 41).astype("int32")
model = keras.Sequential(
    [
        keras.Input((40,), dtype="int32"),
        keras.layers.Embedding(90, 100),
        keras.layers.LSTM(128, return_sequences=True),
        keras.layers.LSTM(128),
        keras.layers.Dense(90, activation="softmax"),
    ]
)
model.compile("adam", "sparse_categorical_crossentropy")
model.fit(windows[:, :40], windows[:, 40], batch_size=128, epochs=20, verbose=1)
