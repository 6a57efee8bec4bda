import time

import tensorflow as tf
from tensor2tensor.data_generators.algorithmic import AlgorithmicReverseBinary40


def fetch(ids):
    time.sleep(0.015)  # blame
    return ids


def fetch_remotely(_problem, example, _mode, _hparams):
    inputs = tf.reshape(tf.py_func(fetch, [example["inputs"]], tf.int64), [-1])
    return dict(example, inputs=inputs)


AlgorithmicReverseBinary40.preprocess_example = fetch_remotely
