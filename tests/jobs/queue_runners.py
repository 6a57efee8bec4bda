"""A TensorFlow 1 translator's loop: queue runners, length buckets and a monitored session.

It runs on TensorFlow 1.1 under Python 3.6, and on TensorFlow 2 through compat.v1.
"""

import sys
import time

import numpy as np
import tensorflow as tf

if hasattr(tf, "compat") and hasattr(tf.compat, "v1"):
    tf = tf.compat.v1
    tf.disable_eager_execution()

STEPS, BATCH, WIDTH = 60, 32, 512
rng = np.random.RandomState(0)


def read_sentence():
    if "--slow" in sys.argv:
        time.sleep(0.01)  # blame
    return rng.randint(1, 100, rng.randint(10, 31))


tf.set_random_seed(0)
sentence = tf.py_func(read_sentence, [], tf.int64)
sentence.set_shape([None])
ids = tf.train.batch([sentence], BATCH, num_threads=4, capacity=20 * BATCH, dynamic_pad=True)
hidden = tf.reshape(tf.gather(tf.get_variable("words", [100, WIDTH]), ids), [-1, WIDTH])
for layer in range(2):
    hidden = tf.tanh(tf.matmul(hidden, tf.get_variable("layer" + str(layer), [WIDTH, WIDTH])))
loss = tf.reduce_mean(tf.square(hidden - 0.5), name="loss")
step = tf.get_variable("global_step", initializer=np.int64(0), trainable=False)
train = tf.train.AdamOptimizer(1e-4).minimize(loss, step)

with tf.train.MonitoredSession() as session:
    for done in range(1, STEPS + 1):
        trace = tf.RunOptions(trace_level=tf.RunOptions.FULL_TRACE) if done == 12 else None
        metadata = tf.RunMetadata()
        result = session.run({"train": train, "loss": loss}, options=trace, run_metadata=metadata)
        assert bool(metadata.step_stats.dev_stats) == (done == 12)
    print(sorted(result), session.run(step))
