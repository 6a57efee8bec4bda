import sys

import pytest

from whyidle.readers import storage

MODEL = """
    import keras, numpy as np, tensorflow as tf
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((64,)), keras.layers.Dense(64), keras.layers.Dense(1)])
    optimizer = keras.optimizers.Adam()
    optimizer.build(model.trainable_weights)
    rows = np.random.rand(160, 64).astype("float32")
    dataset = tf.data.Dataset.from_tensor_slices(rows).shuffle(160).batch(16)

    def gradients(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(x)))
        return tape.gradient(loss, model.trainable_weights)
"""


def test_accumulation_and_evaluation_in_a_loop_of_the_jobs_own(shell):
    job = shell.write(
        MODEL,
        """
        import time
        gradients = tf.function(gradients)
        apply = tf.function(lambda a, b: optimizer.apply([x + y for x, y in zip(a, b)]))
        score = tf.function(lambda x: tf.reduce_mean(model(x)))
        for epoch in range(20):
            for index, x in enumerate(dataset):
                if index % 2:
                    apply(first, gradients(x))
                else:
                    first = gradients(x)
            for _ in range(100):
                score(rows)
        print([weights.sum() for weights in model.get_weights()])
        """,
    )
    outcome = shell.python(job)
    assert outcome.stdout == shell.execute(sys.executable, job).stdout != "", outcome.stderr
    assert outcome.report["throughput"]["steps"] == 100
    assert outcome.per_step("samples_per_s") == pytest.approx(32)
    assert outcome.report["verdict"] == "evaluation-stall", outcome.stderr
    assert outcome.report["findings"][0]["where"][0]["code"] == "score(rows)"


def test_an_eager_loop_is_told_to_compile_and_keeps_its_own_profiler(shell):
    outcome = shell.script(
        MODEL,
        """
        for step, x in enumerate(dataset.repeat(5)):
            if step == 15:
                tf.profiler.experimental.start("logs")
            optimizer.apply(gradients(x))
            if step == 17:
                tf.profiler.experimental.stop()
        """,
    )
    assert outcome.report["throughput"]["steps"] == 50
    assert outcome.per_step("samples_per_s") == pytest.approx(16)
    assert outcome.report["verdict"] == "launch-bound", outcome.stderr
    assert "tf.function" in outcome.report["findings"][0]["advice"][0]
    explained = shell.whyidle("explain", "logs", "-o", "report.json")
    assert explained.report["devices"][0]["activity_ms"] > 0


@pytest.mark.slow
def test_a_pipeline_that_is_read_inside_the_step(shell):
    source = """
        import time
        def fetch(x):
            time.sleep(0.04)
            return x
        remote = lambda x: tf.ensure_shape(tf.numpy_function(fetch, [x], tf.float32), [16, 64])
        iterator = iter(dataset.repeat().map(remote))
        step = tf.function(lambda batches: optimizer.apply(gradients(next(batches))))
        for _ in range(40):
            step(iterator)
        time.sleep(1)  # TensorFlow deadlocks if it frees an iterator whose Python is still running.
    """
    plain = shell.script(MODEL, source)
    first = plain.report["findings"][0]
    assert (first["rule"], first["where"][0]["code"]) == ("slow-input", "time.sleep(0.04)")
    assert first["share"] > 0.7 and first["fixes"] == [first["fixes"][0], "prefetch=4"]
    assert plain.per_step("samples_per_s") == pytest.approx(16)
    applied = shell.applying("workers=4 prefetch=4", MODEL, source)
    assert applied.in_force == {"workers=4", "prefetch=4"}


def test_the_fast_path_loses_no_step_and_times_each_fetch(shell):
    source = """
        step = tf.function(lambda x: optimizer.apply(gradients(x)))
        for x in dataset.repeat(30):
            step(x)
    """
    outcome = shell.script(MODEL, source, flags=["--light", "--save", "run"])
    steps = storage.load(next(shell.folder.glob("run/*")).read_bytes()).processes[0].run.steps
    assert len(steps) == 300 and (steps.counted == 0).sum() > 100
    assert steps.input_ns[steps.counted == 0].min() > 0
    assert outcome.per_step("samples_per_s") == pytest.approx(16)


def test_many_steps_in_one_compiled_call(shell):
    outcome = shell.script(
        MODEL,
        """
        @tf.function
        def ten_steps(batches):
            for _ in tf.range(10):
                optimizer.apply(gradients(next(batches)))
        iterator = iter(tf.data.Dataset.from_tensor_slices(rows[:100]).batch(64).repeat())
        for _ in range(30):
            ten_steps(iterator)
        """,
    )
    assert outcome.report["throughput"]["steps"] == 300
    assert outcome.per_step("samples_per_s") == pytest.approx(50)


def test_a_queue_behind_a_fed_tensor_is_left_alone(shell):
    outcome = shell.script(
        """
        import numpy as np, tensorflow.compat.v1 as tf
        tf.disable_eager_execution()
        never_filled = tf.FIFOQueue(9, [tf.int32], [[5]])
        ids = tf.placeholder_with_default(never_filled.dequeue_many(8), [None, 5])
        loss = tf.reduce_mean(tf.square(tf.gather(tf.get_variable("words", [9, 4]), ids)))
        updates = [tf.train.GradientDescentOptimizer(0.1).minimize(loss) for _ in range(2)]
        with tf.Session(config=tf.ConfigProto(operation_timeout_in_ms=20000)) as session:
            session.run(tf.global_variables_initializer())
            for _ in range(30):
                session.run(updates[0], {ids: np.ones((4, 5), "int32")})
                session.run(updates[1], {ids.name: np.ones((4, 5), "int32")})
        """
    )
    assert outcome.report["throughput"]["steps"] == 30
    assert outcome.per_step("samples_per_s") == pytest.approx(4)
