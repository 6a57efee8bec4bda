"""Each command and each fix, on the oldest torch that is supported, a middle one and the newest."""

import subprocess
import sys
from pathlib import Path

import pytest
from tune import test_recipe_runs

from stacks.environments import built_by_conda
from whyidle.fixes import FIXES

pytestmark = [pytest.mark.versions, pytest.mark.cold]

PACKAGES = {
    "3.9": ["torch==2.1.2", "numpy<2", "setuptools<70"],
    "3.12": ["torch==2.7.1", "numpy", "setuptools"],
    "3.14": ["torch", "numpy", f"--editable={Path(__file__).parents[2]}"],
}
# It has no __main__ guard, and a lambda that no other kind of worker than a fork can be given.
JOB = """
    import gc, hashlib, os, sys, time, torch
    torch.manual_seed(0)
    sleep_s, epochs, is_wasteful = float(sys.argv[1]), int(sys.argv[2]), sys.argv[3:]
    class Texts(torch.utils.data.Dataset):
        rows = [torch.randint(1, 50, (n % 20 + 2,)) for n in range(800)]
        def __len__(self):
            return len(self.rows)
        def __getitem__(self, index):
            time.sleep(sleep_s)
            return self.rows[index]
    pad = lambda rows: torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    loader = torch.utils.data.DataLoader(Texts(), 4, shuffle=True, collate_fn=pad)
    width = 16
    model = torch.nn.Sequential(torch.nn.Embedding(50, width), torch.nn.Linear(width, 1))
    optimizer = torch.optim.Adam(model.parameters())
    torch.autograd.set_detect_anomaly(bool(is_wasteful))
    for epoch in range(epochs):
        for batch in loader:
            optimizer.zero_grad()
            (model(batch) - 1).square().mean().backward()
            optimizer.step()
            for _ in range(20 * bool(is_wasteful)):
                gc.collect(0)
                torch.cuda.empty_cache()
    print(hashlib.sha1(model[1].weight.detach().numpy().tobytes()).hexdigest())
"""


@pytest.fixture(scope="module", params=PACKAGES)
def python(request):
    return built_by_conda(request.param, PACKAGES[request.param]) / "python"


@pytest.fixture
def whyidle(shell, python):
    """It runs on the job's own Python where it is installed there."""
    shell.write(JOB)
    own = python if python.with_name("whyidle").exists() else sys.executable

    def run(command, *flags, job):
        arguments = [command, "-o", "report.json", *flags, "--", python, "job.py", *job]
        outcome = shell.execute(own, "-m", "whyidle", *arguments)
        assert outcome.code == 0 and "Traceback" not in outcome.stderr, outcome.stderr
        assert not [n for n in outcome.report["notes"] if "switched off" in n], outcome.stderr
        return outcome

    return run


def test_run_and_auto_leave_the_weights_and_name_the_line(shell, whyidle, python):
    shell.write(JOB.replace("width = 16", "width = 2048"))  # Or all of its work is dispatch.
    plain = shell.execute(python, "job.py", 0, 1).stdout
    for flags in ([], ["--auto"]):
        outcome = whyidle("run", *flags, job=[0.005, 1])
        (place, *_), rates = outcome.report["findings"][0]["where"], outcome.report["throughput"]
        assert (outcome.stdout, outcome.rules[0], rates["steps"]) == (plain, "slow-input", 200)
        assert place["code"] == "time.sleep(sleep_s)"
        assert outcome.report["devices"][0]["ledger"]["causes_ms"]["compute"] > 0


def test_auto_keeps_workers_where_it_may(whyidle):
    best = whyidle("run", "--auto", "--allow", "numerics", job=[0.01, 12]).report["best"]
    assert best["fixes"][0].startswith("workers=") and best["speedup"] > 1.5
    assert best["interval"][0] > 1  # A large gain gets few pairs, and so a wide interval.


def test_tune_proves_workers_and_its_patch_runs(shell, whyidle, python):
    plain = shell.execute(python, "job.py", 0, 1).stdout
    report = whyidle("tune", "--try", "workers=4", "-o", "fix.diff", job=[0.01, 99]).report
    assert (report["best"]["risk"], report["confirmed"]) == ("exact", True)
    subprocess.run(["git", "apply", "fix.diff"], cwd=shell.folder, check=True)
    assert "num_workers=4" in (shell.folder / "job.py").read_text()
    assert shell.execute(python, "job.py", 0, 1).stdout == plain


def test_a_recipe_is_proven_applied_and_patched(shell, whyidle, python):
    shell.write(test_recipe_runs.JOB)
    report = whyidle("tune", *test_recipe_runs.TRY, job=[]).report
    applied = whyidle("run", "--light", "--apply", "tuned", job=[]).stdout
    test_recipe_runs.assert_followed(shell, report, [python, "job.py"], applied)


TOGETHER = [
    "workers=2 prefetch=3 persistent_workers=true batch_size=8 bucket=true threads=2 debug=off "
    "gc=rare empty_cache=rare fused_optimizer=true autocast=bf16 pin_memory=true tf32=true "
    "cudnn_benchmark=true cuda_graph=true",
    "max_tokens=200 gc=freeze compile=true debug=off lr_scale=2 validate_args=false "
    "cache=true checkpointing=off trim_padding=true channels_last=true attention=sdpa",
]
NEED_A_GPU = {"pin_memory=true", "tf32=true", "cudnn_benchmark=true", "cuda_graph=true"}
NEED_ANOTHER_JOB = {"cache=true", "checkpointing=off", "trim_padding=true"}
NEED_ANOTHER_JOB |= {"channels_last=true", "attention=sdpa"}
ABSENT = {"3.9": {"fused_optimizer=true"}}  # On a CPU, before torch 2.4.


@pytest.mark.parametrize("fixes", TOGETHER, ids=["most", "others"])
def test_each_fix_takes_effect_or_says_why_not(shell, whyidle, request, fixes):
    names = {each.partition("=")[0] for each in " ".join(TOGETHER).split()}
    assert names | {"accumulation"} == {name for name, fix in FIXES.items() if "torch" in fix.edits}
    shell.write(f"fixes = {fixes.split()}", name="whyidle.toml")
    outcome = whyidle("run", "--light", "--apply", ".", job=[0, 2, "wasteful"])
    absent = set(fixes.split()) & (
        NEED_A_GPU | NEED_ANOTHER_JOB | ABSENT.get(request.node.callspec.params["python"], set())
    )
    assert outcome.in_force == set(fixes.split()) - absent, outcome.report["notes"]
    assert all(f"{each} had no effect" in outcome.stderr for each in absent)


def test_a_job_that_compiles_whole_is_counted_and_unharmed(shell, whyidle):
    job = """
        import torch
        model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh())
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        loss = torch.compile(lambda x: model(x).sum(), backend="aot_eager", fullgraph=True)
        update = torch.compile(optimizer.step, backend="aot_eager")
        for _ in range(40):
            loss(torch.ones(4, 8)).backward()
            update()
        print(torch._dynamo.utils.counters["stats"]["unique_graphs"])
    """
    shell.write(job)
    outcome = whyidle("run", job=[])
    assert outcome.report["throughput"]["steps"] == 40 and int(outcome.stdout) <= 3
