"""Each planted fault is found on its line, and its cured twin is not accused.

`make test` replays a recording of each, and runs those that need most of the probe.
"""

import json

import msgspec
import pytest
from conftest import JOBS, Outcome
from planted import (
    FAULTS,
    GRAPH_FAULTS,
    HEALTHY,
    QUEUE_RUNNERS,
    RECORDINGS,
    assert_found,
    assert_not_found,
    assert_queue_is_judged,
    each,
)
from traces import explained

ALWAYS_RUN = {
    *("debug_mode", "per_sample_loop__no_loader", "recompilation", "slow_input__no_loader"),
    *("worker_restart", "distillation", "slow_input__map"),
}


def live(jobs):
    slow = {job: [] if job.stem in ALWAYS_RUN else [pytest.mark.slow] for job in jobs}
    return pytest.mark.parametrize("job", [pytest.param(j, id=j.stem, marks=slow[j]) for j in jobs])


def replayed(job, suffix=""):
    report = explained(RECORDINGS / f"{job.stem}{suffix}.whyidle")
    text = msgspec.json.encode(report).decode().replace("/project/tests/jobs", str(JOBS))
    return Outcome(report.exit_code, "", report.summary, json.loads(text))


@each(FAULTS + GRAPH_FAULTS)
def test_a_recorded_fault_is_the_first_finding_on_its_line(job):
    assert_found(replayed(job), job)


@each(FAULTS)
def test_a_recorded_twin_does_not_get_the_finding(job):
    assert_not_found(replayed(job, ".fixed"), job)


def test_a_slowdown_shows_through_other_load():
    """Its steps took 37, 39, 68, 56, 42, 46, 46 and 51 ms in the eighths of the run."""
    report = explained(RECORDINGS / "slowdown__beside_load.whyidle")
    assert report.verdict == "slowdown" and "# blame" in report.findings[0].where[0].code


def test_a_burst_of_load_on_a_brief_run_is_no_slowdown():
    """Its steps do the same work, and train for a fraction of a second between evaluations."""
    report = explained(RECORDINGS / "steady__beside_load.whyidle")
    assert [finding.rule for finding in report.findings] == ["evaluation-stall"]


@each(HEALTHY)
def test_a_recorded_healthy_job_gets_no_finding(job):
    assert replayed(job).report["verdict"] == "healthy"


@live(FAULTS + GRAPH_FAULTS)
def test_fault_is_the_first_finding_on_its_line(shell, job):
    assert_found(shell.python(job), job)


@pytest.mark.slow
@each(FAULTS + GRAPH_FAULTS)
def test_fixed_twin_does_not_get_the_finding(shell, job):
    assert_not_found(shell.python(job, "--fixed"), job)


@live(HEALTHY)
def test_healthy_job_gets_no_finding(shell, job):
    outcome = shell.python(job)
    assert outcome.report["verdict"] == "healthy", outcome.stderr


@pytest.mark.slow
@pytest.mark.parametrize("slow", [False, True])
def test_queue_runners(shell, slow):
    assert_queue_is_judged(shell.python(QUEUE_RUNNERS, *["--slow"] * slow), slow)


def test_input_inside_the_graph_is_not_cleared_without_a_window(shell):
    outcome = shell.python(QUEUE_RUNNERS, "--slow", flags=["--light", "--steps", "12"])
    assert outcome.report["throughput"]["steps"] == 12
    assert outcome.report["verdict"] == "unknown"
    assert "inside the graph" in outcome.report["summary"]


def test_anomaly_detection_that_passes_for_computing_is_not_given_a_small_share(shell):
    job = """
        import torch
        torch.autograd.set_detect_anomaly(True)
        model, x = torch.nn.Linear(1024, 1024), torch.randn(512, 1024)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for _ in range(30):
            model(x).mean().backward()
            optimizer.step()
    """
    findings = {each["rule"]: each for each in shell.script(job).report["findings"]}
    found = findings["debug-mode"]
    assert [place["code"] for place in found["where"]] == [
        "torch.autograd.set_detect_anomaly(True)"
    ]
    # Its checks run inside operators, so it has either no share or a labelled estimate.
    is_unsized = (found["share"], found["at_most"]) == (None, None)
    assert is_unsized or (found["estimated"] and 0.15 <= found["share"] < 0.6), found
