"""A recurrent model of bytes in Keras, with Adam under a cosine that is counted in updates."""

import time

import data
import keras

BATCH = 8
keras.utils.set_random_seed(data.SEED)
train, valid = data.text_windows(16000, 11)
layers = [keras.layers.Embedding(128, 16), keras.layers.GRU(48, return_sequences=True)]
model = keras.Sequential([keras.Input((10,)), *layers, keras.layers.Dense(128)])
schedule = keras.optimizers.schedules.CosineDecay(0.003, decay_steps=8000)
loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
model.compile(keras.optimizers.Adam(schedule), loss)
began_s = time.perf_counter()
model.fit(train[:, :-1], train[:, 1:], batch_size=BATCH, epochs=4, verbose=0)
data.report(began_s, lambda: model.evaluate(valid[:, :-1], valid[:, 1:], 1000, verbose=0))
