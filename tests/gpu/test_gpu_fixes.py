"""What each fix learns on CUDA: alone, under DistributedDataParallel, and on a second GPU."""

import json
import sys

import pytest
from probe.test_fix_safety import TORCHRUN, gave_up

pytestmark = pytest.mark.gpu

JOB = """
    import json, os, sys, torch
    from torch import distributed, nn
    device, rank = torch.device(sys.argv[1]), int(os.environ.get("RANK", 0))
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm, self.norm = nn.LSTM(8, 8, batch_first=True), nn.BatchNorm1d(8)
            self.drop, self.out, self.unused = nn.Dropout(0.1), nn.Linear(8, 1), nn.Linear(8, 1)
        def forward(self, x):
            return self.out(self.drop(self.norm(self.lstm(x)[0][:, -1])))
    torch.manual_seed(0)
    model = bare = Model().to(device)
    bare.lstm.requires_grad_("RANK" in os.environ)  # DDP cannot unfreeze.
    if "RANK" in os.environ:
        distributed.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    torch.manual_seed(rank)
    losses = []
    for step, x in enumerate(torch.utils.data.DataLoader(torch.randn(640, 3, 8), 16, True)):
        step == 20 and bare.requires_grad_(True)
        x = x.to(device)
        optimizer.zero_grad()
        loss = (model(x) - x[:, -1, :1]).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        for _ in range(3):
            torch.cuda.empty_cache()
    weights = nn.utils.parameters_to_vector(bare.parameters()).tolist()
    facts = {"losses": losses, "weights": weights, "unused": bare.unused.weight.grad is None}
    json.dump(facts, open(f"rank{rank}.json", "w"))
"""
PLACES = [
    pytest.param([], "cuda:0", id="alone"),
    pytest.param(TORCHRUN, "cuda:0", id="ddp"),
    pytest.param([], "cuda:1", id="second GPU", marks=pytest.mark.needs("two GPUs")),
]
# Each with how far its weights may be from the plain run's.
FIXES = [
    ("pin_memory=true empty_cache=rare", 0),
    ("fused_optimizer=true tf32=true", 0.01),
    ("cuda_graph=true", 0.001),
    ("autocast=fp16", 0.03),
    ("autocast=bf16 cuda_graph=true fused_optimizer=true", 0.06),
    pytest.param("cudnn_benchmark=true", 0.01, marks=pytest.mark.needs("cuDNN")),
    pytest.param("autocast=bf16 compile=true", 0.2, marks=pytest.mark.needs("Triton")),
    pytest.param("compile=cuda-graphs", 0.2, marks=pytest.mark.needs("Triton")),
]
_plain_runs = {}


def train(shell, launcher, device, fixes=None):
    shell.env["GLOO_SOCKET_IFNAME"] = "lo"
    command = [sys.executable, *launcher, shell.write(JOB), device]
    if fixes:
        shell.write(f"fixes = {json.dumps(fixes.split())}", name="whyidle.toml")
    outcome = shell.run(*command, flags=["--apply", "."]) if fixes else shell.execute(*command)
    assert outcome.code == 0 and "switched off" not in outcome.stderr, outcome.stderr
    return outcome, [json.loads(each.read_text()) for each in sorted(shell.folder.glob("rank*"))]


@pytest.mark.parametrize(("launcher", "device"), PLACES)
@pytest.mark.parametrize(("fixes", "tolerance"), FIXES)
def test_a_fix_learns_what_the_plain_job_does(shell, launcher, device, fixes, tolerance):
    place = (len(launcher), device)
    if place not in _plain_runs:
        _plain_runs[place] = train(shell, launcher, device)[1]
    outcome, ranks = train(shell, launcher, device, fixes)
    assert outcome.in_force == set(fixes.split()), outcome.report["notes"]
    assert {each["id"] for each in outcome.report["devices"] if each["ledger"]} == {device}
    for ours, plain in zip(ranks, _plain_runs[place], strict=True):
        assert ours["weights"] == ranks[0]["weights"]
        assert ours["weights"] == pytest.approx(plain["weights"], abs=tolerance, rel=0)
        assert sum(ours["losses"][-10:]) < 0.8 * sum(ours["losses"][:10])
        assert ours["unused"] and plain["unused"]


AWKWARD = """
    import random, torch
    from torch import nn
    class Model(nn.Sequential):
        scale, calls, settings = 1.0, 0, dict(gain=1)
        def forward(self, x):
            {forward}
    torch.manual_seed(0), random.seed(0)
    model = Model(nn.Linear(8, 8), nn.Dropout(0.2), nn.Tanh(), nn.Linear(8, 1)).cuda()
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    for step in range(30):
        x = torch.randn(16, 8).cuda().requires_grad_()
        optimizer.zero_grad()
        loss = model(x).square().mean()
        {between}
        loss.backward()
        optimizer.step()
    print(*nn.utils.parameters_to_vector(model.parameters()).tolist())
"""
PLAIN = "return super().forward(x) * self.scale"


@pytest.mark.parametrize(
    ("forward", "between", "reason"),
    [
        (PLAIN, "model.scale = 1 + step // 15", None),
        (f"{PLAIN} * (1 + step // 15)", "", "not called again"),
        (f"{PLAIN} * self.settings['gain']", "Model.settings['gain'] = 1 + step // 15", None),
        ("global kept; kept = super().forward(x); return kept", "", "or a global"),
        ("torch.kept = super().forward(x); return torch.kept", "", None),
        (f"{PLAIN} * random.random()", "", "random numbers on the CPU"),
        (f"self.calls += 1; {PLAIN} * min(self.calls / 20, 1)", "", "changes its own attributes"),
        (
            PLAIN,
            "step == 12 and model[0].register_forward_hook(lambda *call: 2 * call[2])",
            "hooks",
        ),
        (PLAIN, "step > 12 and loss.backward(retain_graph=True)", "twice"),
        (
            PLAIN,
            "if step > 12: loss = loss + torch.autograd.grad(loss, x, create_graph=True)[0].norm()",
            "twice",
        ),
        (f"{PLAIN} * x.std().item()", "", "wait for the GPU"),
        (f"torch.cuda.synchronize(); {PLAIN}", "", "cannot be replayed"),
    ],
    ids=[
        "set",
        "global",
        "nested",
        "writes",
        "kept",
        "draws",
        "counts",
        "hooked",
        "retained",
        "penalty",
        "reads",
        "syncs",
    ],
)
def test_a_graph_never_changes_what_an_awkward_model_learns(shell, forward, between, reason):
    outcome = shell.applying("cuda_graph=true", AWKWARD.format(forward=forward, between=between))
    plain = [float(each) for each in shell.execute(sys.executable, "job.py").stdout.split()]
    assert [float(each) for each in outcome.stdout.split()] == pytest.approx(plain, abs=1e-5)
    (note,) = [each for each in outcome.report["notes"] if "cuda_graph=" in each]
    assert (reason or "In force") in note


def test_a_graph_outlasts_another_fix_that_gives_up_inside_it(shell):
    broken = "import torch\ntorch.compile = lambda call, mode: lambda *args: 1 / 0"
    shell.write('fixes = ["compile=true", "cuda_graph=true"]', name="whyidle.toml")
    job = shell.write(broken, AWKWARD.format(forward=PLAIN, between=""))
    outcome = shell.python(job, flags=["--light", "--apply", "."])
    assert (outcome.in_force, [*gave_up(outcome)]) == ({"cuda_graph=true"}, ["compile=true"])


def test_launches_are_unblocked_in_a_loop_that_updates_by_hand(shell):
    shell.env["CUDA_LAUNCH_BLOCKING"] = "1"
    source = """
        import os, torch
        weight = torch.ones(8, device="cuda", requires_grad=True)
        for _ in range(40):
            weight.square().sum().backward()
            weight.data -= 0.01 * weight.grad
            weight.grad = None
        print(os.environ.get("CUDA_LAUNCH_BLOCKING") == "1")
    """
    outcome = shell.applying("debug=off", source)
    assert outcome.in_force == {"debug=off"} and outcome.stdout == "False\n"
    assert outcome.report["throughput"]["steps"] == 40


def test_a_graph_leaves_a_model_that_talks_to_other_ranks_alone(shell):
    forward = f"torch.distributed.all_reduce(x.detach().sum()); {PLAIN}"
    start = "import torch\ntorch.distributed.init_process_group('gloo')"
    shell.write('fixes = ["cuda_graph=true", "autocast=fp16"]', name="whyidle.toml")
    job = shell.write(start, AWKWARD.format(forward=forward, between=""))
    outcome = shell.python(*TORCHRUN, job, flags=["--light", "--apply", "."])
    reasons = gave_up(outcome)
    assert outcome.code == 0 and "other ranks" in reasons["cuda_graph=true"], outcome.stderr
    assert "one loss scale" in reasons["autocast=fp16"]


def test_recurrent_dropout_is_replayed_only_without_cudnn(shell):
    job = """
        import torch
        torch.manual_seed(0)
        model = torch.nn.LSTM(8, 8, num_layers=2, dropout=0.3).cuda()
        optimizer = torch.optim.SGD(model.parameters(), 0.5)
        for step in range(20):
            torch.manual_seed(step)
            optimizer.zero_grad()
            (model(torch.randn(3, 4, 8).cuda())[0] - 1).square().mean().backward()
            optimizer.step()
        print(int(torch.backends.cudnn.enabled), *model.bias_hh_l0.tolist())
    """
    outcome = shell.applying("cuda_graph=true", job)
    plain = [float(each) for each in shell.execute(sys.executable, "job.py").stdout.split()]
    assert [float(each) for each in outcome.stdout.split()] == pytest.approx(plain, abs=1e-5)
    assert bool(gave_up(outcome)) == bool(plain[0]) != bool(outcome.in_force)


def test_fixes_cope_with_a_dataset_on_the_gpu_and_the_newer_precision_setting(shell):
    job = """
        import torch
        torch.backends.fp32_precision = "ieee"
        model = torch.nn.Linear(8, 1).cuda()
        optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
        for x in torch.utils.data.DataLoader(torch.randn(40, 8).cuda(), 4):
            model(x).sum().backward()
            optimizer.step()
        print(torch.backends.cuda.matmul.fp32_precision)
    """
    outcome = shell.applying("pin_memory=true workers=1 tf32=true fused_optimizer=true", job)
    assert outcome.stdout == "tf32\n" and gave_up(outcome).keys() == {
        "workers=1",
        "pin_memory=true",
    }
    assert outcome.in_force == {"tf32=true", "fused_optimizer=true"}


def test_pinning_leaves_lazy_layers_and_tensor_subclasses_alone(shell):
    job = """
        import torch
        class Picture(torch.Tensor):
            @classmethod
            def __torch_function__(cls, function, types, args=(), kwargs=None):
                seen.add(function)
                return super().__torch_function__(function, types, args, kwargs)
        own_to, seen = torch._C.TensorBase.to, set()
        model = torch.nn.LazyLinear(4).to("cuda")
        model(torch.zeros(1, 8, device="cuda"))
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for rows in torch.utils.data.DataLoader(torch.randn(80, 8), 4):
            model(rows.as_subclass(Picture).to("cuda")).square().mean().backward()
            optimizer.step()
        print(rows.is_pinned(), own_to in seen)
    """
    assert shell.applying("pin_memory=true", job).stdout == "True True\n"


def test_memory_that_torch_does_not_count_is_absent(shell):
    job = """
        import torch
        def refuse(*_):
            raise RuntimeError("CUDAPluggableAllocator does not yet support getDeviceStats")
        torch._C._cuda_memoryStats = refuse
        model = torch.nn.Linear(64, 64).cuda()
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for _ in range(40):
            model(torch.ones(8, 64, device="cuda")).sum().backward()
            optimizer.step()
    """
    report = shell.script(job).report
    assert report["devices"][0]["id"] == "cuda:0"
    assert (report["compute"] or {}).get("peak_memory_bytes") is None


def test_no_job_with_graphs_is_profiled_under_cuda_11(shell):
    job = """
        import torch
        torch.version.cuda = "11.8"
        weight = torch.ones(8, device="cuda", requires_grad=True)
        optimizer, graph = torch.optim.SGD([weight], 0.01), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            weight.detach() * 2
        for _ in range(40):
            weight.square().sum().backward()
            optimizer.step()
            assert not torch.autograd._profiler_enabled()
    """
    assert "under CUDA 11" in " ".join(shell.script(job).report["notes"])


ON_THE_SECOND_GPU = """
    import sys, torch
    model = torch.nn.Linear(64, 64).to("cuda:1")
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    x = torch.randn(64, 64).to("cuda:1")
    for step in range(int(sys.argv[1])):
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        assert not torch._C._cuda_hasPrimaryContext(0), step
"""


@pytest.mark.needs("two GPUs")
def test_nothing_of_ours_starts_cuda_on_a_gpu_that_the_job_does_not_use(shell):
    job = [sys.executable, shell.write(ON_THE_SECOND_GPU)]
    watched = shell.run(*job, 40)
    assert watched.code == 0, watched.stderr
    assert watched.report["devices"][0]["ledger"]["causes_ms"]["compute"] > 0
    flags = ["--try", "fused_optimizer=true", "--budget", "40s", "-o", "report.json"]
    tuned = shell.whyidle("tune", *flags, "--", *job, 10**6)
    assert tuned.report["trials"][0]["outcome"] not in ("failed", "rejected"), tuned.stderr
    assert tuned.report["devices"][0]["id"] == "cuda:1"
