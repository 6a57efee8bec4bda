"""A live run on a GPU is accounted by its evidence, and as its trace would be."""

import numpy as np
import pytest
from rebuilt import as_live
from rules.test_live_rules import US, gpu_recording
from traces import ORIGIN_US, Trace, explained, shares

from whyidle import api, readers
from whyidle.model import recording as model
from whyidle.model.stacks import Frame
from whyidle.model.timeline import Lines

TRACES = [
    "bert_small_h100_inference_mostly_idle",
    "ddp_convnet_v100_busy_ns_timestamps",
    "ddp_resnet_a100_rank0of2",
    "dlrm_v100_8ranks/rank0",
    "recsys_a100_rank0of16_compile_cudagraphs",
    "recsys_a100_rank3of8",
    "resnet18_mi300x_no_memory_pool_stacks",
    "resnet50_2021-01/workers0",
    "resnet50_v100_2021-06/workers0_span1",
    "resnet50_v100_2021-06/workers4_span1",
    "resnet_2080ti_dataloader_workers_no_steps",
    "resnet_mi300x_rank0of8_comm_heavy_stacks",
]


@pytest.mark.parametrize("name", TRACES)
def test_a_run_rebuilt_from_a_real_trace_has_the_traces_ledger(corpus, name):
    path = corpus / "kineto" / f"{name}.pt.trace.json.gz"
    traced, live = explained(path), api.diagnose(as_live(readers.read_file(path)))
    assert live.verdict == traced.verdict
    causes = dict.fromkeys(shares(traced) | shares(live), 0)
    assert causes | shares(live) == pytest.approx(causes | shares(traced), abs=0.03)


def line(recording, number, code, function="<module>"):
    outer = [Frame("train.py", number, "<module>", "user", "helper(x)")] * (function != "<module>")
    return recording.stacks.add([*outer, Frame("train.py", number, function, "user", code)])


def sample(run, stack_at):
    """Ten in each plain step. `stack_at` gets the step's number, and how far into it one is."""
    steps = run.steps.take(run.steps.phase == model.Phase.PLAIN)
    rows = [
        (
            start + (end - start) * (10 * k + 9) // 100,
            (end - start) // 10,
            -1,
            0,
            stack_at(n, k / 10),
            0,
            1,
        )
        for n, (start, end) in enumerate(zip(steps.start_ns, steps.end_ns, strict=True))
        for k in range(10)
    ]
    run.samples = model.Samples.from_rows(rows)


WAITS = ["v = loss.item()", "print(loss.item())", "log.write(str(loss))", "np.save(f, y.cpu())"]


@pytest.mark.parametrize("has_lines", [False, True])
@pytest.mark.parametrize("code", [*WAITS, "x = x.to(device)"])
def test_a_wait_for_the_gpu_has_one_cause_whatever_its_line_says(code, has_lines):
    def step(trace):
        trace.host("aten::linear", 3000)
        trace.launch(7000)
        trace.sync()

    recording = gpu_recording(step, 10010)
    (process,) = recording.processes
    forward, waiting = line(recording, 5, "loss = model(x)"), line(recording, 9, code)
    process.run.training_stacks, process.run.feeding_stacks = [forward], [waiting] * ("to(" in code)
    sample(process.run, lambda _, part: forward if part < 0.3 else waiting)
    if has_lines:
        starts_us = ORIGIN_US + np.array([0, 3010, 10010])
        process.timeline.lines = Lines(US * starts_us, np.array([forward, waiting, -1]))
    report = api.diagnose(recording)
    assert shares(report) == pytest.approx({"compute": 0.7, "sync": 0.3}, abs=0.005)
    assert report.verdict == "host-sync"


@pytest.mark.parametrize("code", WAITS)
@pytest.mark.parametrize("work_us", [0, 60_000])
def test_a_rare_wait_costs_only_what_the_devices_clock_shows(code, work_us):
    """The host runs ahead, and catches up in every tenth step, where it may also do real work."""
    recording = gpu_recording(lambda trace: trace.launch(10_000, dispatch=2000), 10_000)
    run = recording.processes[0].run
    plain, stalls = run.steps.phase == model.Phase.PLAIN, np.arange(40) % 10 == 4
    lost_us = stalls * (1500 + work_us)
    lengths_ns = US * (2000 + 80_000 * stalls + lost_us)
    run.steps.end_ns[plain] = run.steps.start_ns[plain][0] + np.cumsum(lengths_ns)
    run.steps.start_ns[plain] = run.steps.end_ns[plain] - lengths_ns
    ends_ns = run.steps.end_ns[5:]
    run.device_ends = model.DeviceEnds(ends_ns, US * np.cumsum([0, *(10_000 + lost_us)]))
    forward, waiting = line(recording, 5, "loss = model(x)"), line(recording, 9, code)
    run.training_stacks = [forward]
    sample(run, lambda step, _: waiting if stalls[step] else forward)
    found = shares(api.diagnose(recording))
    if work_us:
        assert found["compute"] == pytest.approx(0.62, abs=0.01) and "sync" not in found
    else:
        assert found.keys() == {"compute", "sync"} and found["sync"] < 0.02


@pytest.mark.parametrize("name", ["log_softmax", "log_marginal", "stable_log", "save_state_mix"])
@pytest.mark.parametrize("is_differentiated", [True, False])
def test_a_function_with_a_backward_pass_is_training_whatever_its_name(name, is_differentiated):
    trace = Trace(gpu=None)
    for number in range(8):
        start, own = trace.now, {"Sequence number": number}
        trace.add("python_function", "train.py(1): <module>", start, 2000)
        trace.add("python_function", f"train.py(7): {name}", start, 1000)
        trace.add("cpu_op", "aten::exp", start, 1000, **own)
        backward = own if is_differentiated else {}
        trace.add("cpu_op", "autograd::engine: ExpBackward0", start + 1000, 1000, **backward)
        trace.add("user_annotation", f"ProfilerStep#{number}", start, 2000)
        trace.now += 2000
    is_work = shares(trace.report())["compute"] > 0.95
    assert is_work == (is_differentiated or name == "log_softmax")
