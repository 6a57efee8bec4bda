import re
import statistics
import subprocess
import sys

import pytest
from planted import FAULTS, GPU_FAULTS, HEALTHY, assert_found, assert_not_found, each

pytestmark = [pytest.mark.gpu, pytest.mark.paced]

ON_CUDA = [job for job in FAULTS if "oversubscribed" not in job.stem] + GPU_FAULTS

METERED = """
import sys, time
import pynvml, torch
from common import batch, classifier, train_step

model, optimizer = classifier()
x, y = batch(4096)
pynvml.nvmlInit()
uuid = str(torch.cuda.get_device_properties(0).uuid)
gpu = pynvml.nvmlDeviceGetHandleByUUID(uuid if uuid.startswith("GPU-") else "GPU-" + uuid)
started = read = time.monotonic()
while time.monotonic() - started < 9:
    train_step(model, optimizer, x, y).item()
    time.sleep(float(sys.argv[1]))
    if time.monotonic() - started > 5 and time.monotonic() - read > 0.25:
        read = time.monotonic()
        print("utilisation", pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu)
"""


@each(ON_CUDA)
def test_fault_is_the_first_finding_on_its_line(shell, job):
    outcome = shell.python(job, "--cuda")
    assert_found(outcome, job)
    assert outcome.report["devices"][0]["id"] == "cuda:0"


@each([job for job in ON_CUDA if "__" not in job.stem])
def test_fixed_twin_does_not_get_the_finding(shell, job):
    assert_not_found(shell.python(job, "--cuda", "--fixed"), job)


@each(HEALTHY)
def test_healthy_job_is_at_most_told_about_precision(shell, job):
    outcome = shell.python(job, "--cuda")
    assert outcome.report["verdict"] in ("healthy", "no-tensor-cores"), outcome.stderr


def test_launch_blocking_is_a_debug_mode(shell):
    shell.env["CUDA_LAUNCH_BLOCKING"] = "1"
    assert "debug-mode" in shell.python(HEALTHY[0], "--cuda").rules


@pytest.mark.parametrize("pause_s", [0, 0.02, 0.08])
def test_busy_share_agrees_with_nvml(shell, pause_s):
    outcome = shell.python(shell.write(METERED), pause_s, "--cuda")
    readings = [int(each) for each in re.findall(r"utilisation (\d+)", outcome.stdout)]
    ledger = outcome.report["devices"][0]["ledger"]
    busy = ledger["causes_ms"]["compute"] / ledger["span_ms"]
    assert busy == pytest.approx(statistics.mean(readings) / 100, abs=0.1)


def test_tuning_times_the_device_and_not_the_host(shell):
    (job,) = [each for each in GPU_FAULTS if each.stem == "no_tensor_cores"]
    flags = ["--try", "autocast=fp16", "--save", "tuned", "-o", "report.json"]
    outcome = shell.whyidle("tune", *flags, "--", sys.executable, job, "--cuda")
    assert outcome.report["best"]["speedup"] > 1.5, outcome.stdout + outcome.stderr


def test_the_driver_is_read_and_a_second_process_is_seen(shell):
    job = shell.write(METERED)
    with subprocess.Popen([sys.executable, job, "0", "--cuda"], env=shell.env) as rival:
        outcome = shell.python(job, 0, "--cuda")
        rival.kill()
    (device,) = outcome.report["devices"]
    assert device["utilization"] > 0.5 and device["sensors"]["used_by_job"]
    assert "shared-gpu" in outcome.rules, outcome.stderr


@pytest.mark.parametrize(("visible", "cause"), [("0", "model-on-cpu"), ("", "hidden-devices")])
def test_a_job_left_on_the_cpu(shell, visible, cause):
    shell.env["CUDA_VISIBLE_DEVICES"] = visible
    first = shell.python(HEALTHY[0]).report["findings"][0]
    assert (first["rule"], first["evidence"]["cause"]) == ("not-on-gpu", cause)


def test_check_finds_the_gpu(shell):
    outcome = shell.whyidle("check", "--python", sys.executable, "-o", "report.json")
    assert outcome.report["frameworks"][0]["on_gpu"], outcome.stdout
