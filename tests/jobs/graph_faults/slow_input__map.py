import tensorflow as tf
from keras_common import FIXED, X, Y, regressor


def whiten(x, y):
    spread = tf.linalg.svd(tf.tile(x, (2, 4)), compute_uv=True)[1]
    return x + 0 * spread[:256, :128], y


dataset = tf.data.Dataset.from_tensors((X, Y)).repeat(50)
dataset = dataset.map(lambda x, y: (x * 2, y))
if not FIXED:
    dataset = dataset.map(whiten)  # blame
dataset = dataset.map(lambda x, y: (x / 2, y))
regressor().fit(dataset.prefetch(2), verbose=0, shuffle=False, callbacks=[])
