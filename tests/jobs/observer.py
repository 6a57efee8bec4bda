"""What the awkward jobs share: a small model, and a look at the process after each update."""

import atexit
import gc
import hashlib
import os
import signal
import sys
import threading
import time
import warnings

import torch
from torch import nn

LONGEST_PAUSE_S = 8

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.1), nn.Linear(8, 1))
x = torch.randn(16, 8)
_seen, _times_s, _pid = [], [], os.getpid()


def update_by_hand():
    with torch.no_grad():
        for weight in model.parameters():
            weight -= 0.01 * weight.grad
            weight.grad = None


def train(steps=30, update=update_by_hand, batch=x, look=True):
    """Thirty steps take it through the profiler window."""
    for _ in range(steps):
        model(batch).square().mean().backward()
        update()
        _times_s.append(time.monotonic())
        if look and (state := _state()) not in _seen:
            _seen.append(state)


def _state():
    descriptors = os.listdir("/proc/self/fd")
    return {
        "threads": [each.name for each in threading.enumerate()],
        "handlers": [str(signal.getsignal(each)).partition(" at ")[0] for each in signal.Signals],
        "blocked": sorted(signal.pthread_sigmask(signal.SIG_BLOCK, [])),
        "descriptors": sorted(descriptors),
        "collecting": gc.isenabled(),
        "variables": sorted(n for n in os.environ if not n.startswith("WHYIDLE_")),
        "path": sys.path[:],
        "filters": len(warnings.filters),
        "hooks": [str(each).partition(" at ")[0] for each in (sys.excepthook, sys.getprofile())],
    }


@atexit.register
def _tell():
    if os.getpid() == _pid:
        weights = b"".join(each.detach().numpy().tobytes() for each in model.parameters())
        state = hashlib.sha256(weights + torch.get_rng_state().numpy().tobytes()).hexdigest()
        pauses_s = [
            b - a for a, b in zip(_times_s, [*_times_s[1:], time.monotonic()], strict=False)
        ]
        print(state, "stalled:", max(pauses_s, default=0) > LONGEST_PAUSE_S, *_seen, sep="\n")
