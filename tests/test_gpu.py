import re
import statistics
import subprocess
import sys

import pytest
from planted import FAULTS, GPU_FAULTS, HEALTHY, assert_found, assert_not_found, each

pytestmark = pytest.mark.gpu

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


@pytest.fixture(autouse=True, scope="module")
def needs_cuda():
    import torch

    if not torch.cuda.is_available():
        pytest.exit("make gpu-check needs a CUDA build of torch and a GPU that it can see", 1)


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


CONVOLVING = """
    import torch
    from torch import nn
    model = nn.Sequential(nn.Conv2d(3, 64, 3), nn.Flatten(), nn.Linear(64 * 30 * 30, 8)).cuda()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-4)
    losses = []
    for epoch in range(10):
        for x in torch.utils.data.DataLoader(torch.randn(256, 3, 32, 32), 32, shuffle=True):
            optimizer.zero_grad()
            loss = model(x.to("cuda")).square().mean()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
            torch.cuda.empty_cache()
    print(all(loss == loss for loss in losses))
"""


@pytest.mark.parametrize(
    "fixes",
    [
        "pin_memory=true tf32=true cudnn_benchmark=true fused_optimizer=true empty_cache=rare",
        "autocast=fp16",
        "autocast=bf16 compile=true",
        "compile=cuda-graphs",
    ],
)
def test_cuda_fixes_take_effect(shell, fixes):
    outcome = shell.applying(fixes, CONVOLVING)
    assert outcome.stdout == "True\n"
    assert outcome.in_force == set(fixes.split()), outcome.report["notes"]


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
