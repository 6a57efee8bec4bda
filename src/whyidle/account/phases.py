"""Divides a live run where its model, its batch size or its pace changes for good."""

import itertools
import math
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from whyidle.account.steps import filled_in, step_times
from whyidle.model.columns import Floats, Ints
from whyidle.model.recording import Loader, Phase, Process, Recording, Run
from whyidle.model.timeline import Timeline

FEWEST_STEPS = 8
MOST_PHASES = 64
# A shared machine's speed wanders by half as much.
NEW_PACE = 2.0
LEAST_PACE_SHARE, FEWEST_PACE_STEPS, LEAST_PACE_NS = 0.1, 20, 10**9
LEVEL = 1.3  # On either side of a new pace.


class Part(NamedTuple):
    recording: Recording
    change: str | None  # What began it.
    start_ns: int
    took_ns: int


def phases_of(recording: Recording) -> list[Part]:
    parts = []
    for processes in (recording.processes, *recording.other_trainings):
        run = processes[0].run if processes else None
        if run is None:
            return [Part(recording, None, 0, 0)]
        starts = _starts(run)
        for begin, end in zip(starts, [*list(starts)[1:], None], strict=True):
            own = [_restricted(each, begin, end) for each in processes]
            steps = run.steps.take(np.arange(len(run.steps))[begin:end])
            part = replace(recording, processes=[each for each in own if each], other_trainings=[])
            took_ns = int(steps.end_ns[-1] - steps.end_ns[0])
            parts.append(Part(part, starts[begin], int(steps.end_ns[0]), took_ns))
    first, *later = sorted(parts, key=lambda each: each.start_ns)
    return [first._replace(change=None), *later]


def _starts(run: Run) -> dict[int, str]:
    """By the number of the first step."""
    times, steps = step_times(run), run.steps
    passes = np.maximum(filled_in(steps.backward_passes, steps.counted == 1), 1)
    pace = np.log(np.maximum(times.unpaused_ns / passes, 1))
    starts = {0: "process"}
    for change in run.changes[: MOST_PHASES if len(run.changes) <= MOST_PHASES else 0]:
        step = int(np.searchsorted(steps.end_ns, change.at_ns, "right"))
        if change.what != "model" and step < len(steps):
            step = _when_it_changed(run, pace, max(starts), step, change.what)
        if step - max(starts) >= FEWEST_STEPS <= len(steps) - step:
            starts[step] = change.what
    for begin, end in itertools.pairwise([*starts, len(steps)]):
        numbers = np.flatnonzero(times.steady[begin:end]) + begin
        for place in _new_paces(pace[numbers], steps.end_ns[numbers]):
            starts[int(numbers[place])] = "pace"
    return dict(sorted(starts.items()))


def _when_it_changed(run: Run, pace: Floats, begin: int, seen: int, what: str) -> int:
    """The probe sees it late, and only in a step that it watches in detail."""
    steps = run.steps
    counted = np.flatnonzero(steps.counted[begin:seen]) + begin
    if what == "batch size":
        is_new = steps.samples[counted] == steps.samples[seen]
        seen = int(counted[np.flatnonzero(~is_new).max(initial=-1) + 1 :].min(initial=seen))
    earliest = int(counted[counted < seen].max(initial=seen - 1)) + 1
    if earliest == seen:
        return seen
    before, after = np.median(pace[begin:earliest]), np.median(pace[seen : seen + 50])
    closer = np.abs(pace[earliest:seen] - before) - np.abs(pace[earliest:seen] - after)
    return earliest + int(np.argmin(np.append(0, np.cumsum(closer))))


def change_point(values: Floats, places: Ints) -> int:
    """Return the place, among these, that best splits a series into two of different means."""
    sums = np.cumsum(values - values.mean())
    return int(places[np.argmax(sums[places - 1] ** 2 / places / (len(values) - places))])


def _new_paces(pace: Floats, at_ns: Ints) -> list[int]:
    least = max(FEWEST_PACE_STEPS, round(LEAST_PACE_SHARE * len(pace)))
    if len(pace) < 2 * least:
        return []
    place = change_point(pace, np.arange(least, len(pace) - least + 1))
    if min(at_ns[place] - at_ns[0], at_ns[-1] - at_ns[place]) < LEAST_PACE_NS:
        return []
    sides = np.array_split(pace[:place], 4), np.array_split(pace[place:], 4)
    before, after = ([math.log(np.exp(each).mean()) for each in side] for side in sides)
    gap = max(min(after) - max(before), min(before) - max(after))
    is_level = max(np.ptp(before), np.ptp(after)) < max(math.log(LEVEL), gap / 2)
    return [place] if gap >= math.log(NEW_PACE) and is_level else []


def _restricted(process: Process, begin: int, end: int | None) -> Process | None:
    run = process.run
    assert run is not None
    if not begin and end is None and not process.earlier_timelines:
        return process
    steps, end = run.steps, min(len(run.steps) if end is None else end, len(run.steps))
    if begin >= end:
        return None
    from_ns, to_ns = int(steps.start_ns[begin]), int(steps.end_ns[end - 1])
    # A window speaks for a later phase only if nothing but the pace has changed since.
    since_ns = max(
        (
            each.at_ns
            for each in run.changes
            if each.at_ns <= steps.end_ns[min(begin + FEWEST_STEPS, end - 1)]
        ),
        default=0,
    )
    timelines = [each for each in (*process.earlier_timelines, process.timeline) if each]
    timeline = next((n for n in timelines[::-1] if since_ns <= _period_ns(n)[0] <= to_ns), None)
    opened_ns, closed_ns = _period_ns(timeline) if timeline else (0, 0)
    is_another = (steps.end_ns < opened_ns) | (steps.start_ns > closed_ns)
    is_another &= np.isin(steps.phase, (Phase.TRACED, Phase.PROFILED))

    def own(loaders: list[Loader]) -> list[Loader]:
        known = [each for each in loaders if each.at_ns <= to_ns]
        return [each for each in known if each.at_ns >= since_ns] or known[-1:]

    workers = run.worker_samples
    restricted = replace(
        run,
        judged=(begin, end),
        steps=replace(steps, phase=np.where(is_another, Phase.RECOVERING, steps.phase)),
        readings=[each for each in run.readings if each.at_ns <= to_ns] or run.readings[:1],
        loaders=own(run.loaders),
        evaluation_loaders=own(run.evaluation_loaders),
        worker_samples=workers.take((workers.at_ns >= from_ns) & (workers.at_ns <= to_ns)),
    )
    return replace(process, run=restricted, timeline=timeline, earlier_timelines=[])


def _period_ns(timeline: Timeline) -> tuple[int, int]:
    host = timeline.host
    return (int(host.start_ns.min()), int(host.end_ns.max())) if len(host) else (-1, -1)
