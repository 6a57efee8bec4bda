import keras
import numpy as np
from keras_common import FIXED, batches, regressor


class Histograms(keras.callbacks.Callback):
    def on_train_batch_end(self, batch, logs=None):
        weights = self.model.get_weights()[2]
        for _ in range(0 if FIXED else 4):
            self.quantiles = np.quantile(weights, [0.1, 0.5, 0.9])  # blame


callbacks = [] if FIXED else [Histograms()]
regressor().fit(batches(), steps_per_epoch=50, verbose=0, shuffle=False, callbacks=callbacks)
