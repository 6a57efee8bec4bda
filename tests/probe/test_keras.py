import sys

import pytest

MODEL = """
    import keras, numpy as np
    keras.utils.set_random_seed(0)
    ids = np.random.randint(1, 50, (200, 12)).astype("int32")
    ids[::2, 6:] = 0
    y = np.random.rand(200, 1).astype("float32")
    layers = keras.layers
    model = keras.Sequential([
        keras.Input((12,), dtype="int32"), layers.Embedding(50, 16), layers.Flatten(),
        layers.Dropout(0.1), layers.Dense(20, activation="relu"), layers.Dense(1),
    ])
"""
CHECKSUM = """
    import hashlib
    print(hashlib.sha1(b"".join(w.tobytes() for w in model.get_weights())).hexdigest())
"""


@pytest.mark.parametrize(
    "backend", ["tensorflow", *(pytest.param(n, marks=pytest.mark.slow) for n in ("torch", "jax"))]
)
def test_fit_is_counted_and_unchanged(shell, backend):
    shell.env["KERAS_BACKEND"] = backend
    job = shell.write(
        MODEL,
        """
        model.compile("adam", "mse")
        model.fit(ids, y, 8, epochs=4, validation_data=(ids[:8], y[:8]), verbose=0)
        model.save("model.keras")
        assert keras.models.load_model("model.keras").compiled
        """,
        CHECKSUM,
    )
    outcome = shell.python(job)
    assert outcome.stdout == shell.execute(sys.executable, job).stdout != "", outcome.stderr
    assert "switched off" not in outcome.stderr
    assert outcome.report["throughput"]["steps"] == 100
    assert outcome.per_step("samples_per_s") == pytest.approx(8)
    assert outcome.per_step("tokens_per_s") == pytest.approx(8 * 9, rel=0.08)
    assert {"compute", "evaluation"} <= outcome.report["devices"][0]["ledger"]["causes_ms"].keys()


@pytest.mark.parametrize("backend", ["tensorflow", pytest.param("jax", marks=pytest.mark.slow)])
def test_several_steps_in_a_call(shell, backend):
    shell.env["KERAS_BACKEND"] = backend
    outcome = shell.script(
        MODEL,
        """
        model.compile("sgd", "mse", steps_per_execution=4)
        model.fit(ids, y, 8, epochs=8, verbose=0)
        model.fit(((ids[:8], y[:8]) for _ in range(10)), verbose=0, shuffle=False)
        print(int(model.optimizer.iterations.numpy()))
        """,
    )
    assert outcome.report["throughput"]["steps"] == int(outcome.stdout) == 210
    assert outcome.per_step("samples_per_s") == pytest.approx(8)


@pytest.mark.slow
def test_two_virtual_devices_add_up(shell):
    outcome = shell.script(
        """
        import keras, numpy as np, tensorflow as tf
        (cpu,) = tf.config.list_physical_devices("CPU")
        halves = [tf.config.LogicalDeviceConfiguration()] * 2
        tf.config.set_logical_device_configuration(cpu, halves)
        with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
            layers = [keras.layers.Embedding(50, 256), keras.layers.Dense(256)]
            model = keras.Sequential([*layers, keras.layers.Flatten(), keras.layers.Dense(1)])
            model.compile("sgd", "mse")
        model.fit(np.random.randint(50, size=(64 * 40, 10)), np.zeros(64 * 40), 64, verbose=0)
        """
    )
    assert outcome.report["throughput"]["steps"] == 40
    assert outcome.per_step("tokens_per_s") == pytest.approx(640)
    devices = outcome.report["devices"]
    assert [each["id"] for each in devices] == ["cpu:0", "cpu:1"]
    assert all(each["ledger"]["causes_ms"]["compute"] > 0 for each in devices)


def test_fixes_take_effect(shell):
    fixes = "batch_size=20 steps_per_execution=5 jit_compile=true mixed_precision=fp16 debug=off"
    fixes += " gc=rare"
    outcome = shell.applying(
        fixes,
        MODEL,
        """
        import gc
        tidy = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: [gc.collect(), gc.collect()])
        model.compile("adam", "mse", run_eagerly=True)
        history = model.fit(ids, y, 8, epochs=7, verbose=0, callbacks=[tidy]).history["loss"]
        print(history[-1] < history[0], type(model.optimizer).__name__)
        print(*(layer.compute_dtype for layer in model.layers[-2:]))
        """,
    )
    assert outcome.stdout.split() == ["True", "LossScaleOptimizer", "float16", "float32"]
    assert outcome.in_force == set(fixes.split()), outcome.report["notes"]
    assert outcome.per_step("samples_per_s") == pytest.approx(20)


@pytest.mark.slow
def test_a_slow_dataset_is_named_and_takes_workers(shell):
    shell.env["KERAS_BACKEND"] = "jax"
    source = """
        import time
        class Remote(keras.utils.PyDataset):
            def __len__(self):
                return 40
            def __getitem__(self, index):
                time.sleep(0.03)
                return ids[:16], y[:16]
        model.compile("sgd", "mse")
        model.fit(Remote(), steps_per_epoch=40, verbose=0)
    """
    plain = shell.script(MODEL, source)
    first = plain.report["findings"][0]
    assert (first["rule"], first["where"][0]["code"]) == ("slow-input", "time.sleep(0.03)")
    assert first["fixes"][0].startswith("workers=")
    assert plain.per_step("samples_per_s") == pytest.approx(16)
    applied = shell.applying("workers=8 bucket=true steps_per_execution=32", MODEL, source)
    assert applied.in_force == {"workers=8"}
    assert applied.report["throughput"]["steps"] == 40
    assert "bucket=true had no effect: it is for another framework." in applied.report["notes"]


@pytest.mark.cold
def test_a_hook_that_does_not_fit_is_switched_off(shell):
    """As in a version that has renamed what the probe looks for."""
    (shell.folder / "keras").mkdir()
    shell.write("__version__ = '9.0'", name="keras/__init__.py")
    shell.env["PYTHONPATH"] = str(shell.folder)
    outcome = shell.python(shell.write("import keras; print(keras.__version__)"))
    assert (outcome.code, outcome.stdout) == (0, "9.0\n")
    assert "The keras hook was switched off" in outcome.report["notes"][0]


@pytest.mark.slow
def test_two_models_that_take_turns_make_one_step(shell):
    shell.env["KERAS_BACKEND"] = "jax"
    outcome = shell.script(
        MODEL,
        """
        other = keras.models.clone_model(model)
        model.compile("sgd", "mse"), other.compile("sgd", "mse")
        for _ in range(30):
            model.train_on_batch(ids[:8], other.predict(ids[:8], batch_size=1, verbose=0))
            other.train_on_batch(ids[:8], y[:8])
        """,
    )
    assert outcome.report["throughput"]["steps"] == 30
    assert outcome.per_step("samples_per_s") == pytest.approx(8)
    (stall,) = [each for each in outcome.report["findings"] if each["rule"] == "evaluation-stall"]
    assert "predict_on_batch" in stall["advice"][0]
