"""The rules that the driver's readings decide, through the real binding and a stand-in library."""

import os
import subprocess
import sys
import time

import pytest

from whyidle.collect.pace import Pace

# The job plays the GPU's part too: `show` sets what the driver reports, with ME for its own id.
JOB = """
    import os, time, torch
    model, x = torch.nn.Linear(4, 1, bias=False), torch.randn(8, 4)

    def show(*gpus):
        with open("draft", "w") as file:
            file.write("\\n".join(gpus).replace("ME", str(os.getpid())))
        os.replace("draft", os.environ["NVML_STATE"])

    def train(seconds):
        for _ in range(int(seconds / 0.02)):
            model(x).sum().backward()
            model.weight.data -= 0.01
            time.sleep(0.02)
"""
OTHER = os.getpid()


def watch(shell, driver, *gpus, then=""):
    driver(*(f"0 0 0 {gpu.split()[3]}" for gpu in gpus))
    return shell.script(
        JOB, f"show(*{gpus!r})\ntrain(3)\n{then}", flags=["--light", "--save", "run"]
    )


def finding(outcome, rule):
    return next(each for each in outcome.report["findings"] if each["rule"] == rule)


def gpus_of(outcome):
    return {each["id"]: each for each in outcome.report["devices"] if each["sensors"]}


@pytest.mark.slow
def test_a_cpu_build_beside_a_gpu_that_someone_else_uses(shell, driver):
    import torch

    outcome = watch(shell, driver, f"90 9000 64 0 {OTHER} 1")
    assert outcome.rules == ["not-on-gpu"] and outcome.report["next"] == "whyidle check"
    cause = finding(outcome, "not-on-gpu")["evidence"]["cause"]
    assert (cause == "cpu-build") == (torch.version.cuda is None)
    assert gpus_of(outcome)["cuda:0"]["sensors"]["used_by_job"] is False


@pytest.mark.slow
def test_gpus_that_hold_the_jobs_memory_and_rest(shell, driver):
    gpus = ("80 9000 0 2 ME", "0 600 1 0 ME", f"0 9000 1 0 {OTHER}", "0 600 1 0 ME")
    outcome = watch(shell, driver, *gpus)
    assert outcome.rules == ["unused-gpu"]
    assert finding(outcome, "unused-gpu")["devices"] == ["cuda:1", "cuda:3"]
    assert list(gpus_of(outcome)) == ["cuda:0", "cuda:1", "cuda:3"]
    working, resting = gpus_of(outcome)["cuda:0"], gpus_of(outcome)["cuda:1"]["sensors"]
    assert (working["utilization"], working["sensors"]["power_w"]) == (0.8, 120)
    assert (working["sensors"]["sm_activity"], working["sensors"]["tensor_activity"]) == (0.3, 0.05)
    assert resting["sm_activity"] is None and resting["temperature_c"] is None
    assert outcome.report["host"]["busy_cores"] < 1
    saved = shell.whyidle("explain", "run", "-o", "report.json").report
    assert saved == outcome.report


@pytest.mark.long
def test_heat_a_rival_and_full_memory(shell, driver):
    outcome = watch(shell, driver, f"100 15950 64 0 ME {OTHER}")
    assert set(outcome.rules) == {"throttled", "shared-gpu", "memory-pressure"}
    assert finding(outcome, "throttled")["at_most"] == 2
    assert finding(outcome, "shared-gpu")["evidence"]["pids"] == str(OTHER)


def test_a_power_cap_and_an_idle_neighbour_are_no_faults(shell, driver):
    outcome = watch(shell, driver, f"100 15000 4 0 ME -{OTHER}")
    assert outcome.rules == [] and "idle processes" in outcome.stderr


@pytest.mark.slow
def test_dips_are_named_after_the_evaluation_that_makes_them(shell, driver):
    driver("0 0 0 0")
    loop = """
        for _ in range(4):
            show("90 9000 0 0 ME")
            train(1.2)
            show("5 9000 0 0 ME")
            model.eval()
            with torch.no_grad():
                for _ in range(10):
                    model(x), time.sleep(0.06)
                model(x)
            model.train()
        show("90 9000 0 0 ME")
        train(0.3)
    """
    outcome = shell.script(JOB, loop, flags=["--light"])
    assert gpus_of(outcome)["cuda:0"]["sensors"]["dips"]["evaluation"] > 0.6
    assert "between 5% and 90%. The dips coincide with evaluation" in outcome.stderr


@pytest.mark.slow
def test_mig_and_a_gpu_that_drops_off_give_absent_readings(shell, driver):
    gone = "show('-1 900 0 1 ME', '-2 0 0 0')\ntrain(1.5)"
    outcome = watch(shell, driver, "-1 900 0 1 ME", "70 900 0 0 ME", then=gone)
    assert [each["utilization"] for each in gpus_of(outcome).values()] == [None, 0.7]
    assert outcome.rules == []
    assert "GPU 0: under MIG" in outcome.stderr and "GPU 1 dropped off" in outcome.stderr


def test_a_driver_that_is_not_loaded_is_a_note(shell, driver):
    outcome = shell.script(JOB, "train(0.7)", flags=["--light"])
    assert "it is not loaded" in outcome.stderr and not gpus_of(outcome)


def test_one_slow_sample_leaves_no_gap_and_many_are_spaced_out():
    pace, waits_s = Pace(0.2, 0.004), []
    for _ in range(6):
        with pace.sampling():
            until_s = time.thread_time() + 0.02
            while time.thread_time() < until_s:
                pass
        waits_s.append(pace.wait_s)
    assert waits_s[0] <= 0.2 and waits_s[-1] > 10


def test_another_processs_load_is_not_the_jobs(shell):
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as other:
        try:
            host = shell.script(JOB, "train(2)", flags=["--light"]).report["host"]
        finally:
            other.kill()
    assert host["busy_cores"] < 0.5 and host["usable_cores"] >= 1


@pytest.mark.parametrize(("uuid", "utilization"), [("1", 0.9), ("GPU-0", 0.1), ("7", None)])
def test_the_jobs_gpu_is_found_by_uuid_whatever_cuda_numbers_it(uuid, utilization):
    from rules.test_live_rules import gpu_run, small_kernels
    from whyidle.model.sensors import GpuSamples, GpuSensors, Machine

    def gpu(index, percent):
        rows = [(at_ms * 1_000_000, percent, *[-1] * 7) for at_ms in range(0, 4000, 100)]
        return GpuSensors(index, GpuSamples.from_rows(rows), uuid=f"GPU-{index}")

    machine = Machine([gpu(0, 10), gpu(1, 90)])
    report = gpu_run(small_kernels, 50_000, readings=({"device_uuid": uuid},), machine=machine)
    assert (report.devices[0].id, report.devices[0].utilization) == ("cuda:0", utilization)
    assert report.verdict != "not-on-gpu"
