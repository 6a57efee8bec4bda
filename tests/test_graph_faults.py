import pytest
from conftest import JOBS
from planted import GRAPH_FAULTS, assert_found, assert_not_found, each

QUEUE_RUNNERS = JOBS / "queue_runners.py"


@each(GRAPH_FAULTS)
def test_fault_is_the_first_finding_on_its_line(shell, job):
    assert_found(shell.python(job), job)


@pytest.mark.slow
@each(GRAPH_FAULTS)
def test_fixed_twin_does_not_get_the_finding(shell, job):
    assert_not_found(shell.python(job, "--fixed"), job)


def assert_queue_is_judged(outcome, slow):
    assert outcome.stdout == "['loss', 'train'] 60\n", outcome.stderr
    assert outcome.report["throughput"]["steps"] == 60
    assert outcome.per_step("samples_per_s") == pytest.approx(32)
    assert outcome.per_step("tokens_per_s") == pytest.approx(32 * 20, rel=0.05)
    assert ("slow-input" in outcome.rules) == slow, outcome.stderr
    if slow:
        assert "time.sleep" in outcome.report["findings"][0]["where"][0]["code"]


@pytest.mark.parametrize("slow", [False, True])
def test_queue_runners(shell, slow):
    assert_queue_is_judged(shell.python(QUEUE_RUNNERS, *["--slow"] * slow), slow)


def test_input_inside_the_graph_is_not_cleared_without_a_window(shell):
    outcome = shell.python(QUEUE_RUNNERS, "--slow", flags=["--light", "--steps", "12"])
    assert outcome.report["throughput"]["steps"] == 12
    assert outcome.report["verdict"] == "unknown"
    assert "inside the graph" in outcome.report["summary"]
