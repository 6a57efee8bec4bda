"""A network for tables in Keras, with SGD at a constant rate, fed by tf.data for some epochs."""

import time

import data
import keras
import tensorflow as tf

keras.utils.set_random_seed(data.SEED)
x, y, valid_x, valid_y = data.table(40000)
rows = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(len(x)).batch(8)
hidden = [keras.layers.Dense(64, "relu") for _ in range(2)]
model = keras.Sequential([keras.Input((24,)), *hidden, keras.layers.Dense(10, "softmax")])
optimizer = keras.optimizers.SGD(learning_rate=0.001, momentum=0.9)
model.compile(optimizer, "sparse_categorical_crossentropy")
began_s = time.perf_counter()
model.fit(rows, epochs=6, verbose=0)
data.report(began_s, lambda: model.evaluate(valid_x, valid_y, 1000, verbose=0))
