import os
import shutil
import subprocess
import sys

import pytest
from conftest import JOBS, WHYIDLE
from planted import RECORDINGS

JOB = JOBS / "ranks.py"


def assert_rank_1_is_late(outcome):
    first = outcome.report["findings"][0]
    assert (first["rule"], first["ranks"]) == ("straggler", [1]), outcome.stderr + outcome.stdout
    assert first["evidence"]["cause"] == "input" and "time.sleep" in first["where"][0]["code"]
    waits_ms = [each["collectives"]["waiting_ms"] for each in outcome.report["devices"]]
    assert waits_ms[0] > 40 and waits_ms[0] > 3 * waits_ms[1]
    assert outcome.report["throughput"]["steps"] == 40
    # Each rank's rate is over its own steady steps. Leaving a rank out would halve this.
    assert outcome.per_step("samples_per_s") == pytest.approx(2 * 768, rel=0.1)


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_a_slow_loader_in_processes_that_the_job_starts(shell, method):
    assert_rank_1_is_late(shell.python(JOB, "input", method))


@pytest.mark.slow
def test_balanced_ranks_get_no_straggler_and_scale(shell):
    outcome = shell.python(JOB, "none", "fork", flags=["--save", "two"])
    assert "straggler" not in outcome.rules and len(outcome.report["devices"]) == 2, outcome.stderr
    shell.env |= {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    alone = shell.python(JOB, "none", flags=["--save", "one"])
    compared = shell.whyidle("compare", "one", "two", "-o", "report.json").report
    assert compared["devices"] == [1, 2]
    # Against each run's own step time: two ranks take twice the samples in a step, so a miscount
    # would be off by a half or more. The ranks' own means differ by a few percent.
    steps_ms = [each.report["throughput"]["step_ms"] for each in (alone, outcome)]
    assert compared["scaling_efficiency"] == pytest.approx(steps_ms[0] / steps_ms[1], rel=0.15)


@pytest.mark.parametrize(("fault", "cause"), [("gc", "gc"), ("uneven", "uneven-batches")])
@pytest.mark.slow
def test_a_late_rank_that_changes(shell, fault, cause):
    outcome = shell.python(JOB, fault, "fork")
    late = outcome.report["findings"][0]
    assert late["rule"] == "straggler" and late["share"] > 0.1, outcome.stderr
    assert (late["evidence"]["cause"], late["evidence"]["late_rank"]) == (cause, None)
    assert ("gc.collect" if fault == "gc" else "DataLoader") in late["where"][0]["code"]


def test_a_killed_rank_still_leaves_a_report(shell):
    outcome = shell.python(JOB, "killed", "fork")
    assert outcome.code == 1 and outcome.report["throughput"]["steps"] == 30
    assert [each["rank"] for each in outcome.report["devices"] if each["ledger"]] == [0, 1]


@pytest.fixture
def machines():
    """How to run a command on each of two machines, and the first one's address and interface."""
    names = [f"whyidle{os.getpid()}{side}" for side in "ab"]
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", names[0]]).returncode:
        yield [[], []], "127.0.0.1", "lo"
        return
    try:
        subprocess.run(["ip", "netns", "add", names[1]], check=True)
        link = f"link add wire netns {names[0]} type veth peer name wire netns {names[1]}"
        subprocess.run(["ip", *link.split()], check=True)
        for number, name in enumerate(names, 1):
            for step in (
                f"addr add 10.77.0.{number}/24 dev wire",
                "link set wire up",
                "link set lo up",
            ):
                subprocess.run(["ip", "-n", name, *step.split()], check=True)
        yield [["ip", "netns", "exec", name] for name in names], "10.77.0.1", "wire"
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name])


def assert_machines_are_merged(shell, saved):
    assert_rank_1_is_late(shell.whyidle("explain", saved, "-o", "report.json"))
    assert "Rank 1 of 2 is missing" in shell.whyidle("explain", saved / "0").stdout


def test_recordings_of_two_machines_are_merged(shell):
    assert_machines_are_merged(shell, RECORDINGS / "two_machines")


@pytest.mark.slow
def test_two_machines_are_merged(shell, machines):
    prefixes, address, interface = machines
    shared = {
        "MASTER_ADDR": address,
        "MASTER_PORT": str(20000 + os.getpid() % 9000),
        "WORLD_SIZE": "2",
    }
    jobs = [
        subprocess.Popen(
            [
                *prefix,
                *WHYIDLE,
                "run",
                "--save",
                f"saved/{rank}",
                "--",
                sys.executable,
                JOB,
                "input",
            ],
            cwd=shell.folder,
            env=shell.env | shared | {"RANK": str(rank), "GLOO_SOCKET_IFNAME": interface},
            stderr=subprocess.DEVNULL,
        )
        for rank, prefix in enumerate(prefixes)
    ]
    assert [job.wait(200) for job in jobs] == [0, 0]
    assert_machines_are_merged(shell, shell.folder / "saved")
