"""Traces from real GPUs, against reference figures worked out independently."""

import json

import pytest
from traces import explained, rules, shares

from whyidle import api
from whyidle.model.errors import InputError


@pytest.fixture
def explain(corpus):
    return lambda name: explained(corpus / "kineto" / f"{name}.pt.trace.json.gz")


def test_every_file_agrees_with_its_reference(corpus):
    truths = json.loads((corpus / "truth.json").read_text())
    assert truths
    for name, truth in truths.items():
        if "error" in truth:
            with pytest.raises(InputError, match="not valid JSON"):
                api.explain([corpus / name])
            continue
        report = explained(corpus / name)
        gpus = {device.id: device for device in report.devices if device.id != "cpu"}
        assert set(gpus) == {f"cuda:{index}" for index in truth["devices"]}, name
        assert gpus or "idle" not in report.summary, name
        for index, expected in truth["devices"].items():
            device = gpus[f"cuda:{index}"]
            assert device.activity_ms == pytest.approx(expected["busy_us"] / 1000, rel=1e-3), name
            assert device.activity_span_ms == pytest.approx(expected["span_us"] / 1000, rel=1e-3)
            assert sum(device.ledger.causes_ms.values()) == pytest.approx(device.ledger.span_ms)


@pytest.mark.parametrize(
    ("name", "verdict", "cause", "share"),
    [
        ("resnet50_v100_2021-06/workers0_span1", "slow-input", "input", 0.28),
        ("resnet_2080ti_dataloader_workers_no_steps", "slow-input", "input", 0.46),
        ("resnet18_mi300x_no_memory_pool_stacks", "allocator-churn", "allocator", 0.89),
        ("particle_transformer_a100/batch16", "launch-bound", "compute", 0.25),
        ("particle_transformer_a100/batch128", "healthy", "dispatch", 0.09),
        (
            "resnet_mi300x_rank0of8_comm_heavy_stacks",
            "exposed-communication",
            "communication",
            0.64,
        ),
        ("ddp_convnet_v100_busy_ns_timestamps", "no-tensor-cores", "compute", 0.98),
        ("course_model_a4000/cold_batch", "unknown", "unexplained", 0.97),
    ],
)
def test_verdict(explain, name, verdict, cause, share):
    report = explain(name)
    assert report.verdict == verdict
    assert shares(report)[cause] == pytest.approx(share, abs=0.04)


def test_workers_that_keep_up_are_not_blamed(explain):
    assert "slow-input" not in rules(explain("resnet50_v100_2021-06/workers4_span1"))


def test_a_busy_gpu_sets_the_step_time(explain):
    report = explain("ddp_convnet_v100_busy_ns_timestamps")
    assert len(report.findings) == 1 and report.throughput.step_ms == pytest.approx(96, abs=1)


def test_graphs_without_their_kernels_do_not_blame_the_host(explain):
    report = explain("recsys_a100_rank0of16_compile_cudagraphs")
    assert set(rules(report)) <= {"exposed-communication"} and shares(report)["unexplained"] > 0.5
    assert "cannot show how idle" in report.summary and "CUDA graphs" in report.notes[0]


def test_a_loop_over_elements_is_named_from_the_traces_stacks(explain):
    finding = explain("sum_puzzle/1_copy_each_element_to_host").findings[0]
    assert finding.rule == "per-sample-loop" and finding.where[0].file.endswith(".py")
