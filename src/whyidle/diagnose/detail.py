"""Draws from a job's accounts what the HTML report shows over time."""

import numpy as np

from whyidle.account.classify_stacks import classify_stacks
from whyidle.account.dips import swing_of
from whyidle.account.machine import gpu_views
from whyidle.account.steps import STALL_MARGIN_NS, step_at, step_times
from whyidle.account.track import sum_by
from whyidle.diagnose.device_timeline import timeline_of
from whyidle.diagnose.examine import Examined
from whyidle.model.cause import Cause
from whyidle.model.columns import ABSENT, Floats, Ints
from whyidle.model.detail import Detail, Dip, Series, Stall
from whyidle.model.recording import Phase, Recording, Run
from whyidle.model.report import DeviceReport, Report
from whyidle.model.stacks import Stacks

MOST_POINTS = 1200
MOST_STALLS = 2000
MOST_TIMELINES = 8


def detail_of(recording: Recording, examined: Examined, report: Report) -> Detail | None:
    return joined(
        [of_device(recording, examined, each, report) for each in devices_to_draw(report)]
    )


def devices_to_draw(report: Report) -> list[DeviceReport]:
    """That of the summary first, and then those that a finding singles out."""
    if report.shown_device is None:
        return []
    shown = report.devices[report.shown_device]
    singled = {rank for each in report.findings if len(each.ranks) <= 2 for rank in each.ranks}
    judged = [each for each in report.devices if each.ledger]
    return sorted(judged, key=lambda n: (n is not shown, n.rank not in singled))[:MOST_TIMELINES]


def joined(details: list[Detail | None]) -> Detail | None:
    drawn = [each for each in details if each]
    if not drawn:
        return None
    drawn[0].timelines = [timeline for each in drawn for timeline in each.timelines]
    return drawn[0]


def of_device(
    recording: Recording, examined: Examined, device: DeviceReport, report: Report
) -> Detail | None:
    peers = [
        n
        for n in examined.peers
        if (n.account.process.rank, n.account.device) == (device.rank, device.id)
    ]
    if not peers:
        return None
    account, job, detail = peers[0].account, recording.job, Detail()
    if account.process.run is not None and job is not None:
        _add_steps(detail, account.process.run, job.started_ns, recording.stacks)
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
                if swing := swing_of(view.samples, [account]):
                    at_s = ((swing.dips.at_ns - job.started_ns) / 1e9).round(4).tolist()
                    rows = zip(
                        at_s, swing.dips.utilization_percent.tolist(), swing.causes, strict=True
                    )
                    detail.dips = [Dip(*each) for each in rows][:: len(at_s) // MOST_POINTS + 1]
    if account.profile.track is not None and account.process.timeline is not None:
        name = f"rank {device.rank}, " * (len({n.rank for n in report.devices}) > 1) + device.id
        count = len(devices_to_draw(report))
        detail.timelines.append(
            timeline_of(name, recording.stacks, account, peers[0].places, count)
        )
    return detail


def _series(at_ns: Ints, values: Floats) -> Series | None:
    if not len(values):
        return None
    firsts = np.arange(0, len(values), -(-len(values) // MOST_POINTS))
    means = np.add.reduceat(values, firsts) / np.diff(np.append(firsts, len(values)))
    return Series(
        (at_ns[firsts] / 1e9).round(4).tolist(), means.round(3).tolist(), len(firsts) < len(values)
    )


def _add_steps(detail: Detail, run: Run, started_ns: int, stacks: Stacks) -> None:
    times, steps = step_times(run), run.steps
    shown = steps.phase == Phase.PLAIN
    shown[0] = False  # It holds the start-up.
    detail.step_ms = _series(steps.end_ns[shown] - started_ns, times.total_ns[shown] / 1e6)
    ends_s = ((steps.end_ns - started_ns) / 1e9).round(4)
    detail.startup_s = float(ends_s[0])
    edges = np.flatnonzero(np.diff(np.concatenate(([True], shown[1:], [True])))).reshape(-1, 2)
    detail.profiled_s = [(float(ends_s[first]), float(ends_s[last])) for first, last in edges]
    usual_ns = np.median(times.total_ns[times.steady])
    slow = np.flatnonzero(times.steady & (times.total_ns > 2 * usual_ns + STALL_MARGIN_NS))
    purposes = classify_stacks(stacks, run.training_stacks, run.feeding_stacks)[run.samples.stack]
    sampled_steps, detail.stall_count = step_at(steps, run.samples.at_ns), len(slow)
    usual = {cause: np.median(each[times.steady]) for cause, each in times.hooked_ns.items()}
    for step in sorted(slow[np.argsort(-times.total_ns[slow])[:MOST_STALLS]].tolist()):
        lost_ns, own = times.total_ns[step] - usual_ns, sampled_steps == step
        causes_ns = sum_by(purposes[own], run.samples.weight_ns[own])
        causes_ns |= {c: ns[step] - usual[c] for c, ns in times.hooked_ns.items() if ns[step]}
        causes_ns[ABSENT] = lost_ns / 2
        cause = max(causes_ns, key=causes_ns.__getitem__)
        label = Cause(Cause.UNEXPLAINED if cause == ABSENT else cause).label
        lengths_ms = (round(float(each) / 1e6, 2) for each in (times.total_ns[step], lost_ns))
        at_s = round(int(steps.end_ns[step] - started_ns) / 1e9, 4)
        detail.stalls.append(Stall(at_s, step + 1, next(lengths_ms), next(lengths_ms), label))
