"""Old versions of TensorFlow, and real systems built on them. `make test-installs` runs these.

WHYIDLE_SYSTEMS names a folder of recipes: for each system, a requirements.txt and a run.sh.
"""

import os
import re
import shutil
import statistics
import subprocess
from pathlib import Path

import pytest
from conftest import pythons
from planted import QUEUE_RUNNERS, assert_queue_is_judged

pytestmark = pytest.mark.installs


def environment(folder, version, *requirements):
    python = next(each for each in pythons() if f"/{version}." in str(each))
    subprocess.run([python, "-m", "venv", folder / "venv"], check=True)
    subprocess.run([folder / "venv/bin/pip", "install", "-q", *requirements], check=True)
    return folder / "venv/bin/python"


def system(shell, name):
    if not os.environ.get("WHYIDLE_SYSTEMS"):
        pytest.skip("WHYIDLE_SYSTEMS is not set")
    for file in Path(os.environ["WHYIDLE_SYSTEMS"], name).glob("*.*"):
        shutil.copyfile(file, shell.folder / file.name)
    python = environment(shell.folder, "3.7", "--no-deps", "-r", shell.folder / "requirements.txt")
    shell.env["PATH"] = f"{python.parent}:{shell.env['PATH']}"
    return python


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


def test_textgenrnn(shell):
    python = system(shell, "textgenrnn")
    outcome = shell.run("sh", "run.sh", 128, 180, 2)
    steps, step_ms = re.findall(r"(\d+)/\1 \[=+\] - \d+s (\d+)ms/step", outcome.stdout)[-1]
    assert outcome.report["throughput"]["steps"] == 2 * int(steps), outcome.stderr
    assert outcome.report["throughput"]["step_ms"] == pytest.approx(int(step_ms), rel=0.1)
    assert outcome.per_step("samples_per_s") == pytest.approx(128)
    assert "slow-input" not in outcome.rules and "switched off" not in outcome.stderr
    slowed = shell.write(
        """
        import runpy, time
        from textgenrnn import model_training
        encode = model_training.process_sequence
        def slowly(*args):
            time.sleep(0.004)
            return encode(*args)
        model_training.process_sequence = slowly
        runpy.run_path("train.py")
        """
    )
    outcome = shell.run(python, slowed, 128, flags=["--steps", "30"])
    assert outcome.report["verdict"] == "slow-input", outcome.stderr
    assert outcome.report["findings"][0]["where"][0]["code"] == "time.sleep(0.004)"


def test_tensor2tensor(shell):
    system(shell, "tensor2tensor")
    outcome = shell.run("sh", "run.sh", 1024, 80)
    logged = re.findall(r"INFO:tensorflow:global_step/sec: ([\d.]+)", outcome.stderr)
    step_ms = statistics.mean(1000 / float(rate) for rate in logged[2:])
    assert outcome.report["throughput"]["steps"] == 80, outcome.stderr
    assert outcome.report["throughput"]["step_ms"] == pytest.approx(step_ms, rel=0.1)
    assert "slow-input" not in outcome.rules and "switched off" not in outcome.stderr
    (shell.folder / "slowed").mkdir()
    shell.write(
        """
        import time
        import tensorflow as tf
        from tensor2tensor.data_generators.algorithmic import AlgorithmicReverseBinary40
        def fetch(ids):
            time.sleep(0.015)
            return ids
        def slowly(problem, example, mode, hparams):
            inputs = tf.reshape(tf.py_func(fetch, [example["inputs"]], tf.int64), [-1])
            return dict(example, inputs=inputs)
        AlgorithmicReverseBinary40.preprocess_example = slowly
        """,
        name="slowed/__init__.py",
    )
    flags = ["--t2t_usr_dir=slowed", "--hparams=batch_size=1024,batch_shuffle_size=0"]
    outcome = shell.run("sh", "run.sh", 1024, 80, *flags)
    assert outcome.report["verdict"] == "slow-input", outcome.stderr
    assert outcome.report["findings"][0]["where"][0]["code"] == "time.sleep(0.015)"
