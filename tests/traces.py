"""Builds PyTorch traces whose right answer is known. Times are microseconds."""

import functools
import json

from whyidle import api
from whyidle.model.stacks import Stacks
from whyidle.readers import kineto, source

A100 = {"id": 0, "name": "NVIDIA A100", "computeMajor": 8, "computeMinor": 0}
ORIGIN_US = 1000


class Trace:
    """A host that launches onto one stream, and a GPU that works through it in order."""

    def __init__(self, gpu=A100, rank=0):
        self.events, self.gpu, self.rank = [], gpu, rank
        self.now = self.gpu_free = ORIGIN_US

    def add(self, category, name, start, length, tid=1, **args):
        pid = 0 if category in ("kernel", "gpu_memcpy") else 9
        event = {"ph": "X", "cat": category, "name": name, "pid": pid, "tid": tid}
        self.events.append(event | {"ts": start, "dur": length, "args": args})

    def host(self, name, length, category="cpu_op"):
        self.add(category, name, self.now, length)
        self.now += length

    def python(self, length):
        self.now += length

    def fetch(self, length, kind="_SingleProcess"):
        self.host(f"enumerate(DataLoader)#{kind}DataLoaderIter.__next__", length, "user_annotation")

    def launch(self, length, name="kernel", dispatch=10, latency=0, call="cudaLaunchKernel", tid=1):
        number = len(self.events)
        self.add("cpu_op", "aten::mm", self.now, dispatch, tid)
        self.add("cuda_runtime", call, self.now + dispatch - 2, 2, tid, correlation=number)
        self.now += dispatch
        if length is not None:
            start = max(self.now + latency, self.gpu_free)
            category = "gpu_memcpy" if name.startswith("Memcpy") else "kernel"
            self.add(category, name, start, length, 7, correlation=number, device=0)
            self.gpu_free = start + length

    def sync(self):
        self.host("cudaStreamSynchronize", max(self.gpu_free - self.now, 1), "cuda_runtime")

    def steps(self, body, count=8):
        for number in range(count):
            start = self.now
            body(self)
            self.add("user_annotation", f"ProfilerStep#{number}", start, self.now - start)
        return self

    def json(self):
        head = {
            "deviceProperties": [self.gpu] if self.gpu else [],
            "distributedInfo": {"rank": self.rank},
        }
        return json.dumps(head | {"traceEvents": self.events}).encode()

    def recording(self):
        return kineto.read(source.of_bytes(self.json()), Stacks())

    def report(self):
        return api.diagnose(self.recording())


@functools.cache
def explained(path):
    """Many tests read the same large files, so none may change the report."""
    return api.explain([path])


def shares(report):
    ledger = report.devices[0].ledger
    return {cause: ms / ledger.span_ms for cause, ms in ledger.causes_ms.items()}


def rules(report):
    return [finding.rule for finding in report.findings]


def advice(report):
    return " ".join(text for each in report.findings for text in each.advice + each.fixes)
