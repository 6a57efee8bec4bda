"""The files that the profilers of TensorFlow and JAX write."""

import gzip
import json
import sys

import pytest


def explain(shell, path):
    outcome = shell.whyidle("explain", path, "-o", "report.json")
    assert outcome.code == 0, outcome.stderr
    return outcome.report


def activity_ms(report):
    return {each["id"]: each["activity_ms"] for each in report["devices"]}


def test_corpus(shell, corpus):
    reports = {path.name: explain(shell, path) for path in (corpus / "xplane").iterdir()}
    for report in reports.values():
        for ledger in filter(None, (each["ledger"] for each in report["devices"])):
            assert sum(ledger["causes_ms"].values()) == pytest.approx(ledger["span_ms"])
    legacy = reports["jax_conv_mi300x_legacy.xplane.pb"]
    assert activity_ms(legacy)["cuda:7"] == pytest.approx(3.5865, abs=1e-4)
    assert all(each["devices"] == ["cuda:7"] for each in legacy["findings"])
    # Its derived line of steps alone covers 19.9 ms.
    assert activity_ms(reports["tf2_multiworker_training_one_step.xplane.pb"])["cuda:4"] < 16
    forms = [reports[f"nogpu_keras_training.{form}"] for form in ("xplane.pb", "trace.json.gz")]
    assert activity_ms(forms[0]) == pytest.approx(activity_ms(forms[1]))
    assert list(activity_ms(forms[0])) == ["cpu"]
    assert reports["tf1_timeline_training_5_runs_merged.json.gz"]["throughput"]["steps"] == 5


def session_timeline(folder, cpu_us, waited_us=0):
    """Five runs. Each waits for a batch, works on the CPU, and then runs one kernel of 1 ms."""
    devices = ["/job:a/cpu:0", "/job:a/gpu:0", "/gpu:0/stream:all", "/gpu:0/stream:7"]
    events = [
        {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": f"{name} Compute"}}
        for pid, name in enumerate(devices)
    ]

    def add(pid, name, op, start_us, length_us):
        place = {"pid": pid, "tid": 0, "ts": 10**15 + start_us, "dur": length_us}
        events.append({"ph": "X", "name": op, "args": {"name": name, "op": op}, **place})

    for run in range(5):
        now = run * (waited_us + cpu_us + 1020)
        add(0, "_SOURCE", "NoOp", now, 1)
        add(0, "batch", "QueueDequeueV2", now + 1, waited_us)
        add(0, "words/lookup", "Gather", now + 1 + waited_us, cpu_us)
        now += waited_us + cpu_us + 1
        add(1, "dense/MatMul", "MatMul", now, 10)
        for stream in (2, 3):
            add(stream, "dense/MatMul", "MatMul", now + 12, 1000)
        add(0, "loss", "Identity", now + 1012, 1)
    path = folder / "timeline.json.gz"
    path.write_bytes(gzip.compress(json.dumps({"traceEvents": events}).encode()))
    return path


def test_a_timeline_names_the_operation_that_was_left_on_the_cpu(shell):
    report = explain(shell, session_timeline(shell.folder, cpu_us=3000))
    assert activity_ms(report) == {"cuda:0": 5}
    assert report["verdict"] == "not-on-gpu"
    assert report["findings"][0]["evidence"]["operations"] == "words/lookup:Gather"


@pytest.mark.parametrize(("waited_us", "verdict"), [(3000, "slow-input"), (5, "healthy")])
def test_a_timeline_says_whether_the_queue_is_the_cause(shell, waited_us, verdict):
    assert explain(shell, session_timeline(shell.folder, 20, waited_us))["verdict"] == verdict


def test_a_real_profile_is_read_without_its_framework_and_refused_when_cut(shell):
    shell.execute(
        sys.executable,
        shell.write(
            """
            import jax
            from jax_common import *
            weights = train_step(initial_weights(), X)[0]
            with jax.profiler.trace("logs"):
                for step in range(6):
                    with jax.profiler.StepTraceAnnotation("train", step_num=step):
                        weights = jax.block_until_ready(train_step(weights, X)[0])
            """
        ),
    )
    for name in ("tensorflow", "jax"):
        shell.write("raise ImportError", name=f"{name}.py")
    (xplane,), (chrome,) = (shell.folder.glob(f"logs/**/*.{end}") for end in ("pb", "json.gz"))
    reports = [explain(shell, path) for path in (xplane, chrome)]
    assert [each["throughput"]["steps"] for each in reports] == [6, 6]
    assert activity_ms(reports[0]) == pytest.approx(activity_ms(reports[1]), rel=0.01)
    xplane.write_bytes(xplane.read_bytes()[:5000])
    outcome = shell.whyidle("explain", xplane)
    assert outcome.code == 2 and "cut or damaged" in outcome.stderr


def test_a_time_too_large_for_any_number_is_refused(shell):
    path = session_timeline(shell.folder, 100)
    path.write_bytes(gzip.decompress(path.read_bytes()).replace(b"%d" % 10**15, b"1e9999999", 1))
    outcome = shell.whyidle("explain", path)
    assert outcome.code == 2 and "Traceback" not in outcome.stderr, outcome.stderr
