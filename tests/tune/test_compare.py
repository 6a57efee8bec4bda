import sys

import numpy as np
import pytest
from conftest import Shell

JOB = """
    import sys, time, torch
    model = torch.nn.Linear(4, 1, bias=False)
    def collate(rows):
        time.sleep(float(sys.argv[2]))
        return torch.stack(rows)
    rows = torch.randn(4000, 4)
    for batch in torch.utils.data.DataLoader(rows, int(sys.argv[1]), collate_fn=collate):
        model(batch).sum().backward()
        model.weight.data -= 0.01
"""


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    shell = Shell(tmp_path_factory.mktemp("runs"))
    job = shell.write(JOB)
    for name, size, wait_s in (("quick", 4, 0.01), ("slow", 4, 0.05), ("large", 64, 0.05)):
        shell.run(sys.executable, job, size, wait_s, flags=["--steps", 45, "--save", name])
    return shell


@pytest.mark.parametrize(
    ("before", "after", "limit", "outcome", "code"),
    [
        ("quick", "slow", "5%", "slower", 1),
        ("quick", "slow", "95%", "slower", 0),
        ("slow", "quick", "5%", "faster", 0),
        ("slow", "slow", "0%", "no-difference", 0),
        # Fewer steps a second, and far more samples.
        ("quick", "large", "5%", "faster", 0),
    ],
)
def test_the_gate(saved, before, after, limit, outcome, code):
    done = saved.whyidle("compare", before, after, "--fail-slower", limit, "-o", "report.json")
    assert (done.code, done.report["outcome"]) == (code, outcome), done.stdout + done.stderr
    low, high = done.report["interval"]
    assert low < done.report["speedup"] < high
    if before != after:
        assert done.report["causes"][0]["cause"] == "input" and "input" in done.stdout


def test_the_interval_allows_for_runs_that_differ_by_seven_percent(saved):
    low, high = saved.whyidle("compare", "slow", "slow", "-o", "report.json").report["interval"]
    first, second = np.random.default_rng(0).lognormal(0, 0.07, (2, 10000))
    assert np.mean((second / first < low) | (second / first > high)) <= 0.05


@pytest.mark.parametrize("arguments", [["missing"], ["slow", "--fail-slower", "0.05"]])
def test_bad_input(saved, arguments):
    done = saved.whyidle("compare", "slow", *arguments)
    assert done.code == 2 and done.stderr.count("\n") == 1


def test_traces_before_and_after_workers(shell, corpus):
    folder = corpus / "kineto/resnet50_v100_2021-06"
    before, after = (next(folder.glob(f"workers{n}_span1*")) for n in (0, 4))
    report = shell.whyidle("compare", before, after, "-o", "report.json").report
    assert report["outcome"] == "faster" and report["causes"][0]["cause"] == "input"
