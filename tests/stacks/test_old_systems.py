"""Old versions of TensorFlow. `make test-installs` runs these."""

import subprocess

import pytest
from conftest import pythons
from planted import QUEUE_RUNNERS, assert_queue_is_judged

pytestmark = pytest.mark.installs


def environment(folder, version, *requirements):
    python = next(each for each in pythons() if f"/{version}." in str(each))
    subprocess.run([python, "-m", "venv", folder / "venv"], check=True)
    subprocess.run([folder / "venv/bin/pip", "install", "-q", *requirements], check=True)
    return folder / "venv/bin/python"


def test_queue_runners_on_tensorflow_1_1(shell):
    needs = ["tensorflow==1.1.0", "wheel<0.38", "werkzeug<2", "protobuf<3.18", "numpy<1.17"]
    python = environment(shell.folder, "3.6", *needs)
    for slow in (False, True):
        assert_queue_is_judged(shell.run(python, QUEUE_RUNNERS, *["--slow"] * slow), slow)


def test_tf_keras_2_11(shell):
    python = environment(shell.folder, "3.7", "--upgrade", "pip")
    subprocess.run([python, "-m", "pip", "install", "-q", "tensorflow-cpu==2.11.0"], check=True)
    job = shell.write(
        """
        import time, numpy as np, tensorflow as tf
        class Remote(tf.keras.utils.Sequence):
            def __len__(self):
                return 43
            def __getitem__(self, index):
                time.sleep(0.05)
                return np.ones((16, 5), "int32"), np.ones(16)
        layers = tf.keras.layers
        slow = layers.GRU(8, reset_after=False)
        model = tf.keras.Sequential([layers.Embedding(9, 8), slow, layers.Dense(1)])
        model.compile("sgd", "mse", steps_per_execution=2)
        model.fit(Remote(), epochs=2, verbose=0)
        """
    )
    outcome = shell.run(python, job)
    assert outcome.report["throughput"]["steps"] == 86, outcome.stderr
    assert outcome.per_step("tokens_per_s") == pytest.approx(80)
    assert outcome.rules[:2] == ["slow-input", "rnn-slow-path"], outcome.stderr
    assert outcome.report["findings"][0]["where"][0]["code"] == "time.sleep(0.05)"
    fixes = {"workers=4", "mixed_precision=bf16", "steps_per_execution=4"}
    shell.write(f"fixes = {sorted(fixes)}", name="whyidle.toml")
    applied = shell.run(python, job, flags=["--apply", "whyidle.toml"])
    assert applied.in_force == fixes, applied.stderr
