"""Live runs that this machine may not be able to make, built from a trace and step times."""

import numpy as np
import pytest
from traces import Trace, advice, rules, shares

from whyidle import api
from whyidle.collect.host import quota_cores
from whyidle.diagnose.examine import Examined
from whyidle.diagnose.findings import find
from whyidle.model import recording as model
from whyidle.model.cause import Cause
from whyidle.model.sensors import GpuSamples, GpuSensors, Machine
from whyidle.model.timeline import HostKind
from whyidle.rules.common.rule import Claim, Group

US = 1000


def gpu_run(*arguments, **options):
    return api.diagnose(gpu_recording(*arguments, **options))


def gpu_recording(
    body,
    step_us,
    input_us=0,
    loader=None,
    cores=8,
    readings=({},),
    machine=None,
    *,
    in_workers=None,
    device_step_us=None,
):
    """A traced step and five profiled ones, made by `body`, then 40 unprofiled ones."""
    recording = Trace().steps(body, 6).recording()
    host = recording.processes[0].timeline.host
    marks, fetches = (host.take(host.kind == kind) for kind in (HostKind.STEP, HostKind.INPUT))
    periods = list(zip(marks.start_ns, marks.end_ns, strict=True))
    edges = marks.end_ns[-1] + US * step_us * np.arange(41)
    phases = [model.Phase.TRACED] + 5 * [model.Phase.PROFILED]
    rows = [
        (*period, phase, 1, 32, -1, -1, 1, 0, 0)
        for period, phase in zip(periods, phases, strict=True)
    ]
    rows += [(e, e + US * step_us, 0, 1, 32, -1, -1, 1, US * input_us, 0) for e in edges[:-1]]
    spans = [(Cause.INPUT, *f, 0, -1) for f in zip(fetches.start_ns, fetches.end_ns, strict=True)]
    recording.processes[0].run = model.Run(
        steps=model.Steps.from_rows(rows),
        spans=model.Spans.from_rows(spans),
        restarts=model.Spans.from_rows([]),
        samples=model.Samples.from_rows([]),
        worker_samples=in_workers or model.Samples.from_rows([]),
        worker_batch_ns=None,
        loaders=[loader] if loader else [],
        readings=[
            model.Reading(int(edges[-1]) * number, model.Settings(device="cuda:0", **facts))
            for number, facts in enumerate(readings)
        ],
        training_stacks=[],
        feeding_stacks=[],
        device_ends=device_step_us
        and model.DeviceEnds(edges, US * device_step_us * np.arange(len(edges))),
    )
    recording.job = model.Job(["python"], 0, cores, model.HostSamples.from_rows([]), 0)
    recording.job.machine = machine
    return recording


def small_kernels(trace):
    for _ in range(100):
        trace.launch(10, dispatch=20)


def fetch_then_compute(trace):
    trace.fetch(3000)
    trace.launch(1000)
    trace.sync()


def test_gaps_that_only_the_profiler_opened_are_not_a_finding():
    report = gpu_run(small_kernels, step_us=1020)
    assert report.verdict == "healthy" and shares(report)["compute"] == pytest.approx(
        0.98, abs=0.01
    )


def test_device_time_stands_and_the_window_shares_out_the_rest():
    report = gpu_run(small_kernels, step_us=1700)
    assert report.verdict == "launch-bound" and report.throughput.step_ms == pytest.approx(1.7)
    assert report.devices[0].ledger.causes_ms == pytest.approx(
        {"compute": 1, "dispatch": 0.7}, abs=0.01
    )


def test_time_that_the_window_did_not_show_is_unexplained():
    report = gpu_run(lambda trace: trace.launch(1000), step_us=3000)
    assert report.verdict == "unknown" and shares(report)["unexplained"] > 0.6


def test_input_hidden_behind_a_busy_gpu_costs_nothing():
    def step(trace):
        trace.fetch(800)
        trace.launch(1000)

    assert gpu_run(step, step_us=1100, input_us=800).verdict == "healthy"


def loader(**changes):
    facts = {"workers": 0, "persistent": False, "streams": False, "workers_settable": True}
    return model.Loader(**facts | changes, built_at=-1, used_at=-1)


@pytest.mark.parametrize(
    ("facts", "cores", "fixes"),
    [
        ({}, 4, ["workers=4"]),
        ({"workers_settable": False}, 4, []),
        ({"workers": 4}, 4, []),
        ({}, 1, []),
    ],
)
def test_workers_are_advised_only_where_they_can_help(facts, cores, fixes):
    report = gpu_run(fetch_then_compute, 4010, 3000, loader(**facts), cores)
    assert rules(report) == ["slow-input"]
    assert report.findings[0].share == pytest.approx(0.75, abs=0.03)
    assert report.findings[0].fixes == fixes
    assert ("workers" in advice(report)) == bool(fixes)


def test_workers_that_queue_for_two_cores_are_not_doubled():
    """They are off the CPU for most of the time, as workers that wait for a disk are."""
    in_workers = model.Samples.from_rows([(n, 1000, 300, 0, -1, 1, 1) for n in range(50)])
    report = gpu_run(fetch_then_compute, 4010, 3000, loader(workers=4), 2, in_workers=in_workers)
    assert (rules(report), report.findings[0].fixes) == (["slow-input"], [])


def test_findings_are_ranked_by_what_they_could_gain():
    def found(rule, share, gain):
        return rule, None, Claim("", [], [], {}, {Cause.SYNC: share}, gain=(1, gain))

    claims = [found("host-sync", 0.6, 1.12), found("slow-input", 0.3, 3.1)]
    claims.append(("cpu-oversubscribed", None, Claim("", [], [], {}, estimate=0.05)))
    ranked = find([Examined([], None, None, False, [], claims=claims)], Group([], None, []))
    assert [each.rule.name for each in ranked] == ["slow-input", "host-sync", "cpu-oversubscribed"]


def test_a_gpu_is_the_jobs_by_its_number_where_torch_gives_no_uuid():
    gpus = [GpuSensors(n, GpuSamples.from_rows([(0, 9, *7 * [-1])])) for n in range(3)]
    facts = [{"visible_devices": "2,1"}]
    report = gpu_run(lambda trace: trace.launch(1000), 1000, readings=facts, machine=Machine(gpus))
    assert [(each.id, each.sensors.index) for each in report.devices] == [("cuda:0", 2)]


def test_steps_are_timed_by_the_device_where_the_host_runs_ahead():
    report = gpu_run(lambda trace: trace.launch(4300), step_us=710, device_step_us=4300)
    assert report.throughput.step_ms == pytest.approx(4.3, rel=0.01)
    assert shares(report)["compute"] > 0.98


def test_workers_on_a_stream_come_with_a_warning():
    report = gpu_run(fetch_then_compute, 4010, 3000, loader(streams=True))
    assert "split its data" in advice(report)


@pytest.mark.parametrize(
    ("readings", "expected"),
    [
        ([{"launch_blocking": True}], ["debug-mode"]),
        ([{"data_parallel_gpus": 4}], ["data-parallel"]),
        ([{"data_parallel_gpus": 1}], []),
        ([{"allocator_retries": 5}, {"allocator_retries": 40}], ["memory-pressure"]),
        ([{"allocator_retries": 5}, {"allocator_retries": 5}], []),
        ([{"reserved_bytes": 99, "memory_bytes": 100}], []),
    ],
)
def test_settings(readings, expected):
    assert rules(gpu_run(lambda trace: trace.launch(1000), 1000, readings=readings)) == expected


@pytest.mark.parametrize(
    "files",
    [
        {"cpu.max": "50000 100000\n"},
        {"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"},
    ],
)
def test_a_containers_quota_limits_the_cores(tmp_path, files):
    (tmp_path / "cpu").mkdir()
    (tmp_path / "cpu.max").write_text("max 100000\n")
    assert quota_cores(1, tmp_path) == float("inf")
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert quota_cores(1, tmp_path) == 0.5
