import keras
import numpy as np
from keras_common import FIXED

recurrent = keras.layers.LSTM(96, recurrent_dropout=0 if FIXED else 0.2)  # blame
model = keras.Sequential([keras.layers.Embedding(50, 32), recurrent, keras.layers.Dense(1)])
model.compile("sgd", "mse")
model.fit(np.random.randint(50, size=(64 * 35, 20)), np.zeros(64 * 35), batch_size=64, verbose=0)
