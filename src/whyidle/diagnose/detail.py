"""Draws from one device's account what the HTML report shows over time."""

import numpy as np

from whyidle.account import places
from whyidle.account.lines import line_track
from whyidle.account.machine import gpu_views
from whyidle.account.result import Account
from whyidle.account.steps import step_times
from whyidle.account.track import Track
from whyidle.diagnose.examine import Examined
from whyidle.model.cause import WORKING, Cause
from whyidle.model.columns import ABSENT, Floats, Ints
from whyidle.model.detail import Detail, Lane, Series, Stall
from whyidle.model.recording import Phase, Recording, Run
from whyidle.model.report import Place, Report
from whyidle.model.timeline import HostKind

MOST_POINTS = 1200
MOST_STALLS = 60
MOST_PIECES = 30_000
MOST_LABELS = 1500
MOST_PLACES = 400
LONGEST_LABEL = 140


def detail_of(recording: Recording, examined: Examined, report: Report) -> Detail | None:
    """Of the device that the first finding blames, or else of the first."""
    blamed = report.findings[0] if report.findings else None
    peer = min(
        examined.peers,
        key=lambda p: (
            not (
                blamed
                and p.account.process.rank in blamed.ranks
                and p.account.device in blamed.devices
            )
        ),
        default=None,
    )
    if peer is None:
        return None
    account, job = peer.account, recording.job
    several = len({each.rank for each in report.devices}) > 1
    detail = Detail(f"rank {account.process.rank}, " * several + account.device)
    if account.process.run is not None and job is not None:
        _add_steps(detail, account.process.run, job.started_ns)
    elif account.steps_ns is not None and len(account.steps_ns) > 1:
        detail.step_ms = _series(np.cumsum(account.steps_ns), account.steps_ns / 1e6)
    if job is not None:
        host = job.host
        cores = np.diff(host.cpu_ns) / np.maximum(np.diff(host.at_ns), 1)
        detail.busy_cores = _series(host.at_ns[1:] - job.started_ns, np.maximum(cores, 0))
        for view in gpu_views(recording, examined.accounts):
            if any(each is account for each in view.accounts):
                read = view.gpu.samples.take(view.gpu.samples.utilization_percent >= 0)
                detail.gpu_percent = _series(
                    read.at_ns - job.started_ns, read.utilization_percent.astype(float)
                )
    if account.profile.track is not None and account.process.timeline is not None:
        _add_lanes(detail, recording, account, peer.places)
    return detail


def _series(at_ns: Ints, values: Floats) -> Series | None:
    if not len(values):
        return None
    firsts = np.arange(0, len(values), -(-len(values) // MOST_POINTS))
    means = np.add.reduceat(values, firsts) / np.diff(np.append(firsts, len(values)))
    return Series((at_ns[firsts] / 1e9).round(4).tolist(), means.round(3).tolist())


def _add_steps(detail: Detail, run: Run, started_ns: int) -> None:
    times, steps = step_times(run), run.steps
    shown = times.steady | (times.warm_up & (steps.phase == Phase.PLAIN))
    shown[0] = False  # It holds the start-up.
    detail.step_ms = _series(steps.end_ns[shown] - started_ns, times.total_ns[shown] / 1e6)
    usual_ns = np.median(times.total_ns[times.steady])
    slow = np.flatnonzero(times.steady & (times.total_ns > 2 * usual_ns + 2e6))
    for step in sorted(slow[np.argsort(-times.total_ns[slow])[:MOST_STALLS]].tolist()):
        cause, ns = max(
            ((c, each[step]) for c, each in times.hooked_ns.items()), key=lambda p: p[1]
        )
        label = cause.label if ns > (times.total_ns[step] - usual_ns) / 2 else "untimed work"
        at_s = int(steps.end_ns[step] - started_ns) / 1e9
        detail.stalls.append(
            Stall(round(at_s, 4), round(int(times.total_ns[step]) / 1e6, 2), label)
        )


def _add_lanes(
    detail: Detail, recording: Recording, account: Account, usual: dict[Cause, list[Place]]
) -> None:
    timeline, track = account.process.timeline, account.profile.track
    assert timeline is not None and track is not None
    from_ns, to_ns = account.profile.judged_ns
    if account.process.run is not None and len(timeline.lines):
        from_ns = min(from_ns, int(timeline.lines.start_ns[0]))  # The steps that have lines.
    operators = timeline.host.take(timeline.host.kind == HostKind.OPERATOR)
    work = timeline.device.take(
        timeline.device.device == int(account.device.partition(":")[2] or 0)
    )
    running = Track.of(operators.start_ns, operators.name)
    tracks = {"CPU": (track, running)}
    if account.profile.host_track is not None:
        tracks = {
            "Host": (account.profile.host_track, running),
            "GPU": (track, Track.of(work.start_ns, work.name)),
        }
    for each, _ in tracks.values():
        ends_ns = each.pieces(from_ns, to_ns)[1]
        if len(ends_ns) > MOST_PIECES:
            to_ns, detail.is_cut = int(ends_ns[MOST_PIECES - 1]), True
    # The window shows input that no hook timed as plain Python. Its lines come from the samples.
    if not usual.get(Cause.PYTHON) and Cause.INPUT not in track.totals_ns(from_ns, to_ns):
        usual = usual | {Cause.PYTHON: usual.get(Cause.INPUT, [])}
    labels: dict[int, int] = {}
    numbers: dict[tuple[int, int], int] = {}

    def place(cause: int, stack: int) -> int:
        # Of the loader's time, a rule knows the line better than the one that waited for it.
        key = (
            (cause, ABSENT)
            if stack == ABSENT or (cause == Cause.INPUT and usual.get(Cause.INPUT))
            else (ABSENT, stack)
        )
        if key not in numbers and len(numbers) < MOST_PLACES:
            found = (
                usual.get(Cause(cause), [])
                if key[1] == ABSENT
                else places.heaviest(recording.stacks, {stack: 1})
            )
            numbers[key] = len(detail.places) if found else ABSENT
            detail.places += [found] * bool(found)
        return numbers.get(key, ABSENT)

    def label(cause: int, name: int) -> int:
        if name == ABSENT or cause not in (*WORKING, Cause.DISPATCH):
            return ABSENT
        return (
            labels.setdefault(name, len(labels))
            if len(labels) < MOST_LABELS
            else labels.get(name, ABSENT)
        )

    for name, (each, names) in tracks.items():
        starts_ns, ends_ns, causes = each.pieces(from_ns, to_ns)
        middles_ns = starts_ns + (ends_ns - starts_ns) // 2
        on_gpu = np.isin(causes, WORKING) & (name == "GPU")
        stacks = line_track(timeline).at(middles_ns).tolist()
        named = np.where(on_gpu | (name != "GPU"), names.at(middles_ns), ABSENT).tolist()
        detail.lanes.append(
            Lane(
                name,
                ((np.append(starts_ns, to_ns) - from_ns) / 1e3).round(1).tolist(),
                causes.tolist(),
                list(map(label, causes.tolist(), named)),
                [
                    ABSENT if busy else place(c, s)
                    for busy, c, s in zip(on_gpu.tolist(), causes.tolist(), stacks, strict=True)
                ],
            )
        )
    detail.labels = [timeline.names[name][:LONGEST_LABEL] for name in labels]
