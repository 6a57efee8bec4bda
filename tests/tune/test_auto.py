"""`run --auto` from end to end."""

import json
import sys

import pytest
from conftest import JOBS
from jobs import loaders

from whyidle import api
from whyidle.tune.online import session
from whyidle.tune.online.session import OnlineSession

# Watched, it trains until the orders that it has had satisfy `is_done`. Plain, for STEPS steps.
START = """
    import glob, hashlib, itertools, json, os, random, sys, time, torch
    from torch.utils.data import DataLoader
    torch.manual_seed(0)
    journals = os.environ.get("WHYIDLE_JOURNAL")
    sys.sleep_s = 0.005 * bool(journals)  # Where whyidle does not look for changes.
    sys.give_up_s = time.monotonic() + 200
    rank, wrap, noise = 0, lambda model: model, lambda: 0
    is_done = lambda orders: any(each["kept"] and each["begins_comparison"] for each in orders)

    class Rows(torch.utils.data.Dataset):
        rows = torch.randn(4000, 4)
        def __len__(self):
            return len(self.rows)
        def __getitem__(self, index):
            time.sleep(sys.sleep_s)
            return self.rows[index] + noise()

    def ends(step):
        if not journals:
            return step == int(os.environ["STEPS"])
        assert time.monotonic() < sys.give_up_s, "whyidle's report follows"
        names = sorted(glob.glob(journals + "/order-*"), key=lambda n: int(n.split("-")[-1]))
        return step % 20 == 0 and is_done([json.load(open(each)) for each in names])
"""
LOOP = """
    loader = DataLoader(Rows(), batch_size=4, shuffle=True)
    model = wrap(torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(4, 1)))
    optimizer, left = torch.optim.Adam(model.parameters()), 10**9
    for step, batch in enumerate(itertools.chain.from_iterable(itertools.repeat(loader)), 1):
        optimizer.zero_grad()
        model(batch + rank).square().mean().backward()
        optimizer.step()
        time.sleep(0.002 * bool(journals))
        if ends(step):
            break
    if not rank:
        print(step, [each.tolist() for each in model.parameters()], torch.rand(1).item())
"""
FLAGS = ["--auto", "--light", "--allow", "numerics"]


def plain_output(shell, outcome, *command):
    shell.env["STEPS"] = outcome.stdout.split()[0]
    return shell.execute(sys.executable, *command).stdout


@pytest.mark.long
def test_a_slow_dataset_gets_workers_and_the_report_says_how_to_keep_that(shell):
    flags = ["--auto", "--allow", "numerics", "--save", "saved", "-o", "page.html", "-o", "post.md"]
    outcome = shell.script(START, LOOP, flags=flags)
    assert outcome.stdout == plain_output(shell, outcome, shell.folder / "job.py")
    report, best = outcome.report, outcome.report["best"]
    assert (report["verdict"], best["risk"], best["outcome"]) == (
        "slow-input",
        "numerics",
        "faster",
    )
    assert 1 < best["interval"][0] < min(best["speedup"], 12) and report["saved_s"] >= 0
    assert report["throughput"]["steps"] == int(outcome.stdout.split()[0])
    assert outcome.stderr.count(f"{best['fixes'][0]} is on") == 1
    assert f"num_{best['fixes'][0]})" in report["edits"][0]["after"]
    assert all(best["fixes"][0] in (shell.folder / n).read_text() for n in ("page.html", "post.md"))
    applied = shell.python("job.py", flags=["--light", "--steps", "9", "--apply", "saved"])
    assert applied.in_force == set(best["fixes"])


IN_EVERY_RUN = ("relabelled-map", "finalizer")


@pytest.mark.parametrize(
    "kind",
    [pytest.param(n, marks=[pytest.mark.slow] * (n not in IN_EVERY_RUN)) for n in loaders.DATASETS],
)
def test_by_default_an_awkward_dataset_ends_with_the_plain_runs_weights(shell, kind):
    job = [JOBS / "loaders.py", f"{kind},shuffled,whole"]
    plain = shell.execute(sys.executable, *job)
    shell.env["SLEEP_S"] = "0.012"
    outcome = shell.python(*job, flags=["--auto"])
    before, after = json.loads(plain.stdout), json.loads(outcome.stdout)
    assert (after["checksum"], after["built"]) == (before["checksum"], before["built"])
    assert outcome.report["trials"] == []
    if kind != "stream":  # That one is not slow.
        assert "--allow numerics may gain" in outcome.stderr
        assert outcome.report["next"].startswith("whyidle run --auto --allow numerics -- ")


@pytest.mark.slow
def test_ranks_switch_together_and_end_with_the_same_weights(shell):
    ranks = """
        rank = int(not os.fork())
        distributed, alone = torch.distributed, ends
        store = "file://" + os.path.abspath(f"store{bool(journals)}")
        distributed.init_process_group("gloo", store, rank=rank, world_size=2)
        wrap = torch.nn.parallel.DistributedDataParallel
        def ends(step):
            answer = torch.tensor(int(alone(step)))
            distributed.all_reduce(answer)
            return answer
    """
    shell.env["GLOO_SOCKET_IFNAME"] = "lo"
    outcome = shell.script(START, ranks, LOOP, "rank or os.wait()", flags=FLAGS)
    assert outcome.stdout == plain_output(shell, outcome, shell.folder / "job.py")
    assert outcome.report["best"]["speedup"] > 1.3 and len(outcome.report["devices"]) == 2


@pytest.mark.slow
def test_a_job_that_ends_during_a_trial_shows_the_gain_as_unconfirmed(shell):
    ending = "is_done = lambda orders: len(orders) > 24"
    outcome = shell.script(START.replace("% 20", "% 1"), ending, LOOP, flags=FLAGS)
    (trial,) = [each for each in outcome.report["trials"] if each["rounds"]]
    assert outcome.report["best"] is None and trial["speedup"] > 1.5
    shown = outcome.stderr + outcome.stdout
    assert shown.index("Only tested quickly") < shown.index("Next:")


@pytest.mark.slow
def test_it_looks_again_when_the_pace_changes_and_drops_a_gain_that_has_faded(shell, monkeypatch):
    for name, value in {"FIRST_REST_S": 0, "PACE_S": 0.3, "PACE_POLL_S": 0.1}.items():
        monkeypatch.setattr(session, name, value)
    phases = """
        sys.sleep_s, sys.checks = 0, itertools.count()
        def is_done(orders):
            kept = [bool(each["kept"]) for each in orders]
            if not any(kept) and next(sys.checks) > 50:
                sys.sleep_s = 0.005
            if any(kept) and next(sys.checks) % 40 == 0:  # The model becomes what is slow.
                model.register_forward_hook(lambda *_: time.sleep(0.004))
                sys.sleep_s = 0
            return any(kept) and not kept[-1]
    """
    said, job = [], [sys.executable, str(shell.write(START, phases, LOOP))]
    online = OnlineSession("numerics", said.append)
    recording = api.record(job, None, True, None, print, print, print, online)
    result, kept = online.result(api.diagnose(recording))
    assert "is on" in said[0] and "no longer gains" in said[-1]
    assert result.best is None and not kept.fixes


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--auto", "--allow", "optimisation"], "whyidle tune"),
        (["--allow", "exact"], "--auto"),
        (["--auto", "--apply", "x"], "--apply"),
    ],
)
def test_bad_input(shell, flags, said):
    outcome = shell.whyidle("run", *flags, "--", "true")
    assert outcome.code == 2 and said in outcome.stderr


def test_a_job_that_trains_nothing_keeps_its_exit_code(shell):
    outcome = shell.run("sh", "-c", "exit 3", flags=FLAGS)
    assert outcome.code == 3 and outcome.report["trials"] == []
