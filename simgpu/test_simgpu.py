"""Checks the simulator itself, with no whyidle. It needs SIMGPU_DEVICES=2."""

import copy
import json
import time

import pytest
import torch
from torch import nn

MODELS = {
    "convolving": lambda: nn.Sequential(
        nn.Unflatten(1, (1, 6)), nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)
    ),
    "attending": lambda: nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True),
    "lstm": lambda: nn.LSTM(16, 8, 2),
    "gru": lambda: nn.GRU(16, 8),
}


def step(model, optimizer, x):
    optimizer.zero_grad()
    out = model(x)
    loss = ((out[0] if isinstance(out, tuple) else out) - 1).square().mean()
    loss.backward()
    optimizer.step()
    return loss.detach()


@pytest.mark.parametrize("name", MODELS)
def test_training_matches_the_cpu(name):
    torch.manual_seed(0)
    ours, x = MODELS[name](), torch.randn(5, 6, 16)
    theirs = copy.deepcopy(ours).cuda()
    for model, batch in ((ours, x), (theirs, x.cuda())):
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        for _ in range(5):
            step(model, optimizer, batch)
    torch.testing.assert_close(theirs.cpu().state_dict(), ours.state_dict(), atol=1e-4, rtol=1e-4)


def test_the_host_runs_ahead_and_events_time_the_device():
    x, events = torch.ones(700, 700, device="cuda"), [torch.cuda.Event(True) for _ in range(2)]
    (x @ x).sum().item()
    started = time.perf_counter()
    events[0].record()
    for _ in range(30):
        x @ x
    events[1].record()
    launched = time.perf_counter() - started
    torch.cuda.synchronize()
    finished = time.perf_counter() - started
    assert launched < finished / 4 and events[0].elapsed_time(events[1]) / 1000 == pytest.approx(
        finished, rel=0.2
    )


def test_a_replay_trains_and_draws_as_eager_steps_do():
    def train(graphed):
        torch.manual_seed(0)
        model, x = nn.Sequential(nn.Linear(8, 8), nn.Dropout()).cuda(), torch.randn(4, 8).cuda()
        optimizer, side = (
            torch.optim.Adam(model.parameters(), 0.01, capturable=True),
            torch.cuda.Stream(),
        )
        with torch.cuda.stream(side):
            step(model, optimizer, x)
        if graphed:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                step(model, optimizer, x)
        for _ in range(5):
            graph.replay() if graphed else step(model, optimizer, x)
        return model.cpu().state_dict()

    torch.testing.assert_close(train(True), train(False), atol=0, rtol=0)


def test_the_profiler_ties_kernels_to_their_launches(tmp_path):
    x = torch.ones(64, 64)
    with torch.profiler.profile() as profile:
        (x.cuda() @ x.pin_memory().cuda(non_blocking=True)).sum().item()
    profile.export_chrome_trace(str(tmp_path / "trace.json"))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    (product,) = [each for each in events if each.get("name") == "aten::mm"]
    (kernel,) = [each for each in events if each.get("name") == "simgpu_sgemm"]
    (call,) = [
        each
        for each in events
        if each.get("cat") == "cuda_runtime"
        and each["args"]["correlation"] == kernel["args"]["correlation"]
    ]
    assert (
        product["ts"] <= call["ts"] <= product["ts"] + product["dur"]
        and call["ts"] <= kernel["ts"]
        and call["tid"] == product["tid"]
    )
    assert sorted(
        each["name"].split("(")[1] for each in events if each.get("cat") == "gpu_memcpy"
    ) == ["Device -> Pinned)", "Pageable -> Device)", "Pinned -> Device)"]


def test_mixed_precision_masks_and_a_second_device():
    model, scaler = nn.Linear(8, 8).to("cuda:1"), torch.amp.GradScaler(init_scale=4)
    optimizer, before = torch.optim.AdamW(model.parameters(), fused=True), model.weight.clone()
    with torch.autocast("cuda"):
        loss = nn.functional.cross_entropy(
            model(torch.ones(3, 8, device="cuda:1")), torch.arange(3, device="cuda:1")
        )
    scaler.scale(loss).backward(), scaler.step(optimizer), scaler.update()
    assert len(before[before != model.weight]) == 64 and before.to("cuda:0").device.index == 0
    with pytest.raises(RuntimeError, match="same device"):
        before + before.to("cuda:0")


def test_a_wait_spoils_a_capture():
    x = torch.ones(3, device="cuda")
    with pytest.raises(RuntimeError, match="captur"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        x.sum().item()
