import keras
from keras_common import FIXED, batches

model = keras.Sequential([keras.layers.Dense(768) for _ in range(3)] + [keras.layers.Dense(1)])
model.compile("adam", "mse", run_eagerly=not FIXED)  # blame
model.fit(batches(), steps_per_epoch=35, verbose=0, shuffle=False)
