import sys

import numpy as np
import pytest
from conftest import Shell
from planted import RECORDINGS

from whyidle import api, readers
from whyidle.readers import storage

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


def planted(tmp_path, name, *paces_ms, seed=0, wander=0.0):
    """Save a run whose steps take these times, in equal phases, at a speed that wanders."""
    recording, chance = (
        readers.read_file(RECORDINGS / "convnet.whyidle"),
        np.random.default_rng(seed),
    )
    run, count = recording.processes[0].run, 600
    speeds = np.repeat(chance.lognormal(0, wander, 6), count // 6)
    lengths_ns = (1e6 * np.repeat(paces_ms, count // len(paces_ms)) * speeds).astype(int)
    steps = run.steps.take(np.full(count, 5))
    steps.end_ns = run.steps.start_ns[0] + np.cumsum(lengths_ns)
    steps.start_ns, steps.input_ns = steps.end_ns - lengths_ns, steps.input_ns * 0
    run.steps, recording.processes[0].timeline = steps, None
    recording.job.started_unix_ns += seed
    (tmp_path / name).mkdir(exist_ok=True)
    saved = storage.save(recording, tmp_path / name)
    return saved.rename(saved.with_stem(f"run{seed}")).parent


def test_all_phases_count(tmp_path):
    result = api.compare(planted(tmp_path, "plain", 80), planted(tmp_path, "cached", 80, 20, 20))
    assert result.speedup == pytest.approx(2, rel=0.03) and "--since" in result.notes[0]
    assert [each.speedup for each in result.phases] == pytest.approx([1, 4], rel=0.05)


def test_the_interval_follows_the_noise_that_the_runs_show(tmp_path):
    def outcome(name, wander, runs):
        for side, pace_ms in enumerate((50, 58)):
            for seed in range(runs):
                planted(tmp_path, f"{name}{side}", pace_ms, seed=100 * side + seed, wander=wander)
        result = api.compare(tmp_path / f"{name}0", tmp_path / f"{name}1")
        assert result.runs == (runs, runs)
        return result.outcome

    assert outcome("quiet", 0.01, 1) == "slower" and outcome("noisy", 0.15, 1) == "no-difference"
    assert outcome("repeated", 0.15, 8) == "slower"


@pytest.mark.parametrize("arguments", [["missing"], ["slow", "--fail-slower", "0.05"]])
def test_bad_input(saved, arguments):
    done = saved.whyidle("compare", "slow", *arguments)
    assert done.code == 2 and done.stderr.count("\n") == 1


def test_traces_before_and_after_workers(shell, corpus):
    folder = corpus / "kineto/resnet50_v100_2021-06"
    before, after = (next(folder.glob(f"workers{n}_span1*")) for n in (0, 4))
    report = shell.whyidle("compare", before, after, "-o", "report.json").report
    assert report["outcome"] == "faster" and report["causes"][0]["cause"] == "input"
