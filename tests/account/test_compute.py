"""What a healthy job is told, and its trace for Perfetto."""

import json

import pytest
from traces import Trace

from whyidle.account.flops import peak_flops_per_s
from whyidle.readers import storage

HEAVY = """
    import torch
    from torch import nn

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            blocks = [nn.Sequential(nn.Linear(128, 128), nn.ReLU()) for _ in range(3)]
            self.blocks = nn.ModuleList(blocks)
            self.head = nn.Linear(128, 6000)

        def forward(self, x):
            for block in self.blocks:
                x = block(x)
            return self.head(x)[:, :8]

    model, x = Net(), torch.randn(384, 128)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(40):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
    assert not nn.modules.module._global_forward_hooks
"""


def test_the_heavy_module_comes_first_and_the_trace_reads_back(shell):
    outcome = shell.script(HEAVY, flags=["--trace", "trace.json"])
    report, compute = outcome.report, outcome.report["compute"]
    compute_ms = report["devices"][0]["ledger"]["causes_ms"]["compute"]
    modules = {each["name"]: each["ms"] for each in compute["modules"]}
    assert report["verdict"] == "healthy" and "head (Linear)" in outcome.stderr
    assert next(iter(modules)) == "head" and modules["head"] > 5 * modules["blocks.*.0"]
    own_ms = sum(ms for name, ms in modules.items() if not name.startswith("("))
    assert own_ms == pytest.approx(compute_ms, rel=0.1)
    assert compute["operators"][0]["name"] == "aten::linear"
    assert compute["passes_ms"]["backward"] > compute["passes_ms"]["forward"]
    assert compute["peak_memory_bytes"] > 2**27 and compute["flops_per_s"] is None

    events = json.loads((shell.folder / "trace.json").read_text())["traceEvents"]
    assert {"aten::addmm", "head", "step 12"} <= {each["name"] for each in events}
    again = shell.whyidle("explain", "trace.json", "-o", "report.json").report
    assert (again["verdict"], again["devices"]) == ("healthy", report["devices"])


def test_a_module_that_is_computed_again_in_the_backward_pass_takes_no_others_time(shell):
    again = "torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False)"
    job = HEAVY.replace("block(x)", again).replace(
        "import torch\n", "import torch.utils.checkpoint\n"
    )
    job = job.replace("nn.ReLU())", "nn.ReLU(), nn.Linear(128, 128))")
    job = job.replace("model(x).square()", "(model(x) @ torch.ones(8, 20000)).tanh()")
    modules = shell.script(job).report["compute"]["modules"]
    ms = {each["name"]: each["ms"] for each in modules}
    outside_ms = sum(each for name, each in ms.items() if name.startswith("("))
    assert outside_ms > 2 * sum(each for name, each in ms.items() if name.startswith("blocks"))


def test_achieved_flops_are_set_against_the_peak():
    def step(trace):
        trace.launch(10_000)
        trace.events[-3]["args"]["Input Dims"] = [[8192, 8192], [8192, 4096]]
        trace.sync()

    compute = Trace().steps(step).report().compute
    assert compute.flops_per_s == pytest.approx(2 * 8192 * 8192 * 4096 / 0.01, rel=0.01)
    assert compute.peak_flops_per_s == 312e12


def test_flops_are_absent_without_shapes():
    compute = Trace().steps(lambda t: (t.launch(10_000), t.sync())).report().compute
    assert compute.flops_per_s is None and compute.operators[0].name == "aten::mm"


def test_a_modules_lines_are_the_same_with_the_hooks_on_and_off(shell):
    longer = HEAVY.replace("range(40)", "range(120)")
    shell.script(longer, flags=["--save", "saved"])
    recording = storage.load(next(shell.folder.glob("saved/*")).read_bytes())
    stacks, process = recording.stacks, recording.processes[0]

    def in_the_head(numbers):
        sites = {stacks.site(each) for each in numbers.tolist()} - {-1}
        return {each for each in sites if "self.head(x)" in (stacks.leaf(each).code or "")}

    sampled = in_the_head(process.run.samples.stack)
    assert len(sampled) == 1 and sampled == in_the_head(process.timeline.lines.stack)


@pytest.mark.parametrize(
    ("name", "tflops"),
    [
        ("NVIDIA A100-SXM4-80GB", 312),
        ("Tesla V100-PCIE-16GB", 112),
        ("NVIDIA A10G", 70),
        ("NVIDIA L40", 181),
        ("NVIDIA L40S", 362),
        ("NVIDIA H800", 989),
        ("NVIDIA GeForce RTX 4090", 165),
        ("NVIDIA RTX A1000 6GB", None),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
        ("GRID A100-20C", None),
        ("NVIDIA A10-24Q", None),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", None),
    ],
)
def test_only_a_whole_card_that_is_known_has_a_peak(name, tflops):
    assert peak_flops_per_s(name) == (tflops and tflops * 1e12)
