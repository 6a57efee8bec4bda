"""Reads what the profilers of TensorFlow and JAX write. Neither need be installed."""

from pathlib import Path

from whyidle.model.errors import InputError
from whyidle.model.recording import Process, Recording
from whyidle.model.stacks import Stacks
from whyidle.model.timeline import Timeline
from whyidle.readers.source import Source
from whyidle.readers.tensorflow import chrome, protos, sessions
from whyidle.readers.tensorflow.events import Profile
from whyidle.readers.tensorflow.timelines import timeline_of

NO_LINES = "This profile has no source lines. whyidle run finds them."
PYTHON_TRACED = (
    "The profiler traced every Python call, which makes the host several times slower than it is. "
    "Profile with python_tracer_level=0."
)


def looks_like(content: bytes) -> bool:
    return protos.looks_like_xplane(content) or chrome.looks_like(content)


def read(source: Source, stacks: Stacks) -> Recording:
    content = source.whole()
    is_xplane = protos.looks_like_xplane(content)
    profile = protos.read_xplane(content) if is_xplane else chrome.read(content)
    traced = any(each.name.startswith("$") for line in profile.lines for each in line.events)
    notes = [NO_LINES, *[PYTHON_TRACED] * traced]
    return Recording(stacks, [Process(0, _timeline(profile))], notes=notes)


def read_window(folder: Path) -> Timeline:
    """Whichever file the job's version of its framework wrote."""
    for pattern, read_profile in (
        ("**/*.xplane.pb", protos.read_xplane),
        ("events.pb", protos.read_trace_events),
        ("steps.pb", lambda content: sessions.profile_of(protos.read_step_stats(content))),
    ):
        for file in folder.glob(pattern):
            return _timeline(read_profile(file.read_bytes()))
    raise InputError("was not written.")


def _timeline(profile: Profile) -> Timeline:
    timeline = timeline_of(profile)
    if not (len(timeline.host) or len(timeline.device)):
        raise InputError("holds no operations or kernels. Profile while the job is training.")
    return timeline
