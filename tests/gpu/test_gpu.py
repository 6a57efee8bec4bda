import re
import statistics
import subprocess
import sys

import pytest
from planted import FAULTS, GPU_FAULTS, HEALTHY, assert_found, assert_not_found, each

pytestmark = [pytest.mark.gpu, pytest.mark.paced]

# Experience is told by its values, which a paced simulator lacks: see test_gpu_rollouts.py.
ON_CUDA = [n for n in FAULTS if n.stem not in ("cpu_oversubscribed", "rollout_stall")] + GPU_FAULTS

METERED = """
import sys, threading, time
import pynvml, torch
from common import batch, classifier, train_step

model, optimizer = classifier()
x, y = batch(4096)
pynvml.nvmlInit()
uuid = str(torch.cuda.get_device_properties(0).uuid)
gpu = pynvml.nvmlDeviceGetHandleByUUID(uuid if uuid.startswith("GPU-") else "GPU-" + uuid)
def read():
    # On a clock of its own: a reading taken at the same point of each step is biased.
    time.sleep(5)
    while True:
        print("utilisation", pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu)
        time.sleep(0.037)

threading.Thread(target=read, daemon=True).start()
started = time.monotonic()
while time.monotonic() - started < 9:
    train_step(model, optimizer, x, y).item()
    time.sleep(float(sys.argv[1]))
"""


@each(ON_CUDA)
def test_fault_is_the_first_finding_on_its_line(shell, job):
    outcome = shell.python(job, "--cuda")
    assert_found(outcome, job)
    assert outcome.report["devices"][0]["id"] == "cuda:0"
    gains = [each["at_most"] for each in outcome.report["findings"] if not each["estimated"]]
    assert gains == sorted(gains, reverse=True)
    if job.stem in ("pageable_copy", "evaluation_stall"):
        assert outcome.report["summary"].startswith("The GPU computes for training")


@each([job for job in ON_CUDA if "__" not in job.stem])
def test_fixed_twin_does_not_get_the_finding(shell, job):
    assert_not_found(shell.python(job, "--cuda", "--fixed"), job)


@each(HEALTHY)
def test_healthy_job_is_at_most_told_about_precision(shell, job):
    outcome = shell.python(job, "--cuda")
    assert outcome.report["verdict"] in ("healthy", "no-tensor-cores"), outcome.stderr


def test_the_frameworks_own_python_is_part_of_launching(shell):
    job = """
        import torch
        from common import batch, train_step
        model = torch.nn.Sequential(*(torch.nn.Linear(128, 128) for _ in range(8))).cuda()
        optimizer, (x, y) = torch.optim.SGD(model.parameters(), lr=0.01), batch()
        for _ in range(300):
            train_step(model, optimizer, x, y)
    """
    outcome = shell.python(shell.write(job), "--cuda")
    causes_ms = outcome.report["devices"][0]["ledger"]["causes_ms"]
    assert outcome.report["verdict"] == "launch-bound", outcome.stderr
    assert causes_ms.get("python", 0) < causes_ms["dispatch"] / 2, outcome.stderr


def test_launch_blocking_is_a_debug_mode(shell):
    shell.env["CUDA_LAUNCH_BLOCKING"] = "1"
    assert "debug-mode" in shell.python(HEALTHY[0], "--cuda").rules


@pytest.mark.parametrize("pause_s", [0, 0.02, 0.08])
def test_busy_share_agrees_with_nvml(shell, pause_s):
    outcome = shell.python(shell.write(METERED), pause_s, "--cuda")
    readings = [int(each) for each in re.findall(r"utilisation (\d+)", outcome.stdout)]
    ledger = outcome.report["devices"][0]["ledger"]
    busy = ledger["causes_ms"]["compute"] / ledger["span_ms"]
    assert busy == pytest.approx(statistics.mean(readings) / 100, abs=0.05)


def test_a_host_that_runs_ahead_is_timed_by_the_device(shell):
    job = """
        import time, torch
        from common import batch, classifier, train_step
        (model, optimizer), (x, y) = classifier(), batch(512)
        for _ in range(45):
            train_step(model, optimizer, x, y)
        torch.cuda.synchronize()
        started = time.monotonic()
        for _ in range(20):  # Without an update, so these are no steps.
            torch.autograd.grad(model(x).sum(), list(model.parameters()))
        torch.cuda.synchronize()
        print((time.monotonic() - started) / 20 * 1000)
    """
    for flags in ([], ["--light"]):
        outcome = shell.python(shell.write(job), "--cuda", flags=flags)
        step_ms = outcome.report["throughput"]["step_ms"]
        assert step_ms == pytest.approx(float(outcome.stdout), rel=0.25), outcome.stderr


def test_the_drivers_reading_leaves_our_own_window_out(shell):
    outcome = shell.python(shell.write(METERED), 0, "--cuda")
    (device,) = outcome.report["devices"]
    computing = device["ledger"]["causes_ms"]["compute"] / device["ledger"]["span_ms"]
    assert device["utilization"] == pytest.approx(computing, abs=0.05), outcome.stderr
    assert not [note for note in outcome.report["notes"] if "swings" in note]


def test_a_blocking_copy_is_told_to_copy_without_blocking(shell):
    job = """
        import torch
        from common import batch, classifier, train_step
        (model, optimizer), (x, y) = classifier(), batch(512)
        x = x.cpu().pin_memory()
        for _ in range(60):
            on_gpu = x.to("cuda")
            sum(range(300000))
            train_step(model, optimizer, on_gpu, y)
    """
    outcome = shell.python(shell.write(job), "--cuda")
    (finding,) = [each for each in outcome.report["findings"] if each["rule"] == "host-sync"]
    assert "non_blocking" in finding["advice"][0] and ".to(" in finding["where"][0]["code"]


def test_padding_is_no_headline_on_a_gpu_that_is_mostly_idle(shell):
    job = """
        import time, torch
        table = torch.nn.Embedding(9, 8).cuda()
        optimizer = torch.optim.SGD(table.parameters(), 0.01)
        rows = [torch.tensor([1 + n % 8] * (2 + n % 5) + [0] * (62 - n % 5)) for n in range(2400)]
        for ids in torch.utils.data.DataLoader(rows, 8):
            table(ids.cuda()).sum().backward()
            optimizer.step()
            time.sleep(0.01)
    """
    outcome = shell.script(job, flags=["--light"])
    assert outcome.report["throughput"]["tokens_per_s"] and "padding" not in outcome.rules


def test_tuning_times_the_device_and_not_the_host(shell):
    # With no loss, since the paced simulator's values mean nothing.
    job = """
        from common import batch, classifier
        (model, optimizer), (x, _) = classifier(), batch(4096)
        while True:
            out = model(x)
            out.backward(out.detach() * 0)
            optimizer.step()
            optimizer.zero_grad()
    """
    flags = ["--try", "autocast=bf16", "--save", "tuned", "-o", "report.json"]
    outcome = shell.whyidle("tune", *flags, "--", sys.executable, shell.write(job), "--cuda")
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
