import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from traces import Trace, rules, shares

from whyidle.account.track import Track, covered_ns

INTERVALS = st.lists(st.tuples(st.integers(0, 60), st.integers(0, 15)), max_size=12)


def bounds(intervals):
    starts, lengths = np.array(intervals, dtype=np.int64).reshape(-1, 2).T
    return starts, starts + lengths


@given(st.lists(INTERVALS, max_size=4))
def test_painting_agrees_with_counting_each_nanosecond(layers):
    track, expected = Track.constant(9), np.full(80, 9)
    for value, intervals in enumerate(layers):
        track = track.paint(*bounds(intervals), value)
        inside = np.zeros(80, dtype=bool)
        for start, length in intervals:
            inside[start : start + length] = True
        expected[inside] = value
        assert covered_ns(*bounds(intervals)) == inside.sum()
    assert track.at(np.arange(80)).tolist() == expected.tolist()
    assert track.holds(0).between(np.array([5]), np.array([70])) == (expected[5:70] == 0).sum()


KINDS = [
    ("kernel", "gemm"),
    ("kernel", "ncclAllReduce"),
    ("gpu_memcpy", "Memcpy HtoD (Pageable -> Device)"),
    ("cuda_runtime", "cudaLaunchKernel"),
    ("cuda_runtime", "cudaGraphLaunch"),
    ("cuda_runtime", "cudaMemcpyAsync"),
    ("cuda_runtime", "cudaStreamSynchronize"),
    ("cuda_runtime", "cudaMalloc"),
    ("cpu_op", "aten::mm"),
    ("python_function", "train.py(3): main"),
    ("user_annotation", "ProfilerStep#1"),
    ("user_annotation", "Optimizer.step#SGD.step"),
    ("user_annotation", "enumerate(DataLoader)#x"),
]
EVENTS = st.tuples(
    st.sampled_from(KINDS),
    st.integers(1, 3000),
    st.integers(0, 600),
    st.integers(1, 2),
    st.integers(0, 8),
)


@given(st.lists(EVENTS, min_size=1, max_size=60))
def test_any_trace_has_a_ledger_that_sums_to_its_span(events):
    trace, busy_us = Trace(), set()
    for (category, name), start, length, tid, correlation in [(KINDS[0], 1, 5, 1, 0), *events]:
        trace.add(category, name, start, length, tid, correlation=correlation)
        if category in ("kernel", "gpu_memcpy"):
            busy_us.update(range(start, start + length))
    (device,) = trace.report().devices
    assert device.activity_ms == pytest.approx(len(busy_us) / 1000)
    if device.ledger:
        assert sum(device.ledger.causes_ms.values()) == pytest.approx(device.ledger.span_ms)
        assert min(device.ledger.causes_ms.values()) > 0


def test_a_wait_for_input_costs_only_what_the_queue_does_not_cover():
    def step(trace):
        trace.fetch(3000)
        trace.launch(1000)

    report = Trace().steps(step, 50).report()
    assert report.verdict == "slow-input"
    assert shares(report)["input"] == pytest.approx(2 / 3, abs=0.02)
    assert report.findings[0].at_most == pytest.approx(3, abs=0.1)
    assert report.throughput.step_ms == pytest.approx(3.01)


def test_a_step_is_timed_by_the_device_when_the_host_runs_ahead():
    def step(trace):
        trace.fetch(700)
        trace.launch(1000)

    report = Trace().steps(step).report()
    assert report.verdict == "healthy" and shares(report) == {"compute": 1}
    assert report.throughput.step_ms == pytest.approx(1)


def test_time_after_the_launch_is_queued_whatever_the_host_does():
    def step(trace):
        trace.launch(100, latency=900)
        trace.fetch(990)

    report = Trace().steps(step).report()
    assert shares(report)["queued"] > 0.85 and report.findings == []


def test_a_sync_that_only_waits_for_a_busy_gpu_is_not_blamed():
    def step(trace):
        trace.launch(5000)
        trace.sync()

    assert Trace().steps(step).report().verdict == "healthy"


@pytest.mark.parametrize(("kernel_us", "sync_us", "python_us"), [(3000, 1000, 0), (300, 300, 700)])
def test_a_sync_costs_the_idle_time_after_it_up_to_the_lead_it_lost(kernel_us, sync_us, python_us):
    def step(trace):
        trace.launch(kernel_us)
        trace.sync()
        trace.python(990)

    report = Trace().steps(step, 11).report()
    causes_ms = report.devices[0].ledger.causes_ms
    assert causes_ms["sync"] == pytest.approx(sync_us / 100, abs=0.2)
    assert causes_ms.get("python", 0) == pytest.approx(python_us / 100, abs=0.2)
    assert "host-sync" in rules(report)


def test_a_gap_that_autograds_thread_ends_is_judged_by_the_main_thread_too():
    def step(trace):
        trace.fetch(2000)
        trace.launch(100, tid=2)

    assert shares(Trace().steps(step).report())["input"] > 0.9


def test_gaps_with_no_launch_on_record_are_unexplained():
    trace = Trace()
    for start in range(1000, 9000, 1000):
        trace.add("kernel", "gemm", start, 100, device=0)
    report = trace.report()
    assert report.verdict == "unknown" and set(shares(report)) == {"compute", "unexplained"}


def test_launches_whose_kernels_were_lost_are_not_idle_time():
    def step(trace):
        trace.launch(100)
        for _ in range(50):
            trace.launch(None, dispatch=100)

    report = Trace().steps(step).report()
    assert report.verdict == "unknown" and "%" not in report.summary


def test_a_cold_first_step_is_warm_up():
    trace = Trace()
    trace.steps(lambda trace: (trace.launch(10), trace.launch(10, dispatch=900_000)), 1)
    report = trace.steps(lambda trace: trace.launch(1000)).report()
    assert report.verdict == "healthy" and report.throughput.warmup_s == pytest.approx(
        0.9, abs=0.01
    )
