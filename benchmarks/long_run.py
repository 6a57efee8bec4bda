"""A million watched steps: whether the job's memory grows, and how long the report takes."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

JOB = """
import json, time, psutil, torch
weight = torch.nn.Parameter(torch.ones(()))
optimizer, resident = torch.optim.SGD([weight], 1e-6), []
for step in range(1, 1_000_001):
    optimizer.zero_grad()
    weight.square().backward()
    optimizer.step()
    if step % 100_000 == 0:
        resident.append(psutil.Process().memory_info().rss)
print(json.dumps([(resident[-1] - resident[0]) / 2**20, time.time()]))
"""

with tempfile.TemporaryDirectory() as folder:
    (job := Path(folder, "job.py")).write_text(JOB)
    outputs = ["-o", f"{folder}/report.json", "-o", f"{folder}/report.html"]
    command = [sys.executable, "-m", "whyidle", "run", *outputs, "--", sys.executable, job]
    grown_mib, ended_s = json.loads(subprocess.check_output(command))
    report_s = time.time() - ended_s
    steps = json.loads(Path(folder, "report.json").read_text())["throughput"]["steps"]
print(f"{steps:,} steps; {grown_mib:+.1f} MiB after the first tenth; reported in {report_s:.1f} s")
