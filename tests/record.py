"""Records planted jobs for tests/recordings, with their twins, and without this machine's paths.

Usage: record.py tests/jobs/faults/NAME.py...
"""

import os
import sys
import sysconfig
import tempfile
from pathlib import Path

from msgspec.structs import replace
from planted import JOBS, RECORDINGS

from whyidle import api
from whyidle.readers import storage

PLACES = {
    sysconfig.get_path("purelib"): "/environment/site-packages",
    sysconfig.get_path("stdlib"): "/python",
    str(JOBS.parents[1]): "/project",
}


def without_places(text):
    for place, name in PLACES.items():
        text = text.replace(place, name)
    return text


os.environ |= {"PYTHONPATH": str(JOBS), "OMP_NUM_THREADS": "1"}
for job in (Path(each).resolve() for each in sys.argv[1:]):
    for suffix, flags in (("", []), (".fixed", ["--fixed"])):
        command = [sys.executable, str(job), *flags]
        recording = api.record(command, None, False, None, print, lambda _: None, lambda _: None)
        recording.job.command = ["python", without_places(str(job)), *flags]
        frames = recording.stacks.frames
        frames[:] = [replace(n, file=without_places(n.file)) for n in frames]
        controls = recording.processes[0].run.controls
        controls |= {key: replace(n, file=without_places(n.file)) for key, n in controls.items()}
        with tempfile.TemporaryDirectory(dir=RECORDINGS) as folder:
            storage.save(recording, Path(folder)).rename(RECORDINGS / f"{job.stem}{suffix}.whyidle")
