"""graph_job.py FORM PAD_MS: job.py's part in the overhead benchmark, for Keras, TF and JAX."""

import json
import os
import sys
import time
from collections.abc import Iterator

import numpy as np

os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])  # Cores may differ in speed.
form, pad_s = sys.argv[1], float(sys.argv[2]) / 1000
x, y = np.random.rand(32, 32).astype("float32"), np.random.rand(32, 1).astype("float32")
rows, weights = np.ones((8, 768), "float32"), np.ones((768, 768), "float32")


def probe_threads_s() -> float:
    """The runtime's own threads compute the step, so only the probe's are added."""
    import threading

    ours = [each.ident for each in threading.enumerate() if each.name == "whyidle"]
    return sum(time.clock_gettime(time.pthread_getcpuclockid(each)) for each in ours)


def turns() -> Iterator[None]:
    """The caller makes one step for each."""
    for line in sys.stdin:
        steps_s, before_s = [], probe_threads_s()
        for _ in range(int(line)):
            until_s = time.perf_counter() + pad_s
            while time.perf_counter() < until_s:
                rows @ weights
            start_s = time.perf_counter()
            yield
            steps_s.append(time.perf_counter() - start_s)
        answer = {"steps_s": steps_s, "other_threads_s": probe_threads_s() - before_s}
        print(json.dumps(answer), flush=True)


def run_jax() -> None:
    import jax

    def step(layer, x, y):
        loss, change = jax.value_and_grad(lambda each: ((x @ each - y) ** 2).mean())(layer)
        return layer - 0.001 * change, loss

    compiled, layer = jax.jit(step), np.zeros((32, 1), "float32")
    for _ in turns():
        layer, loss = compiled(layer, x, y)
        loss.block_until_ready()


def run_tensorflow() -> None:
    import keras
    import tensorflow as tf

    model = keras.Sequential([keras.Input((32,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    dataset, remaining = tf.data.Dataset.from_tensors((x, y)).repeat(), turns()
    if form == "keras":
        wait = keras.callbacks.LambdaCallback(on_train_batch_begin=lambda *_, **__: next(remaining))
        model.fit(dataset, verbose=0, shuffle=False, callbacks=[wait])
    else:
        step, batches = tf.function(model.train_step), iter(dataset)
        for _ in remaining:
            step(next(batches))


run_jax() if form == "jax" else run_tensorflow()
