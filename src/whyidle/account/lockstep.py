"""Splits the time that ranks spend in collectives into waiting for a late one, and transfer.

Ranks leave a collective together, so the one that was in it for the shortest time came last, and
its time is the transfer. Only lengths are compared: no two clocks need agree.
"""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from whyidle.account.result import Account, RankStep
from whyidle.account.track import Track
from whyidle.model.cause import Cause
from whyidle.model.columns import Floats, Ints
from whyidle.model.timeline import DeviceEvents, DeviceKind, HostEvents, HostKind

NOT_OWN = (Cause.COMMUNICATION, Cause.UNEXPLAINED, Cause.QUEUED)


@dataclass
class Lateness:
    """Per step. Each array has one entry for each account."""

    waiting_ns: Floats
    # How long each made the others wait, by what held it up.
    caused_ns: dict[Cause, Floats] = field(default_factory=dict)
    # How far the mean batch is below a step's largest; None if their sizes are not known.
    unevenness: float | None = None
    # By how much each one's batches exceeded their steps' mean, over the whole run.
    extra_work: Floats | None = None
    steps_late: Counter[int] = field(default_factory=Counter)  # Among the profiled ones.

    def blame(self, cause: Cause, index: int | Ints, amount_ns: float | Floats) -> None:
        np.add.at(
            self.caused_ns.setdefault(cause, np.zeros(len(self.waiting_ns))), index, amount_ns
        )


def rank_steps(
    events: DeviceEvents | HostEvents, track: Track, numbers: Ints, starts_ns: Ints, ends_ns: Ints
) -> dict[int, RankStep]:
    kind = DeviceKind.COLLECTIVE if isinstance(events, DeviceEvents) else HostKind.COLLECTIVE
    chosen = events.kind == kind
    begun_ns, lengths_ns = events.start_ns[chosen], (events.end_ns - events.start_ns)[chosen]
    if not len(begun_ns):
        return {}
    firsts, lasts = (np.searchsorted(begun_ns, each).tolist() for each in (starts_ns, ends_ns))
    return {
        number: RankStep(
            lengths_ns[first:last], {Cause(c): ns for c, ns in track.totals_ns(start, end).items()}
        )
        for number, first, last, start, end in zip(
            numbers.tolist(), firsts, lasts, starts_ns.tolist(), ends_ns.tolist(), strict=True
        )
        if end > start
    }


def lateness(accounts: list[Account]) -> Lateness:
    result = Lateness(np.zeros(len(accounts)))
    held_ns = _from_hooks(accounts, result)
    common = sorted(set.intersection(*(set(each.profile.rank_steps) for each in accounts)))
    for number in common:
        met = [each.profile.rank_steps[number] for each in accounts]
        waits_ns, late_ns = _waits_in_step(met)
        if held_ns is not None and number < held_ns.shape[1]:
            # The hooks have counted this part already, and over far more steps.
            own_ns = np.maximum(waits_ns - (held_ns[:, number].max() - held_ns[:, number]), 0)
            late_ns, waits_ns = late_ns * own_ns.sum() / max(waits_ns.sum(), 1), own_ns
        if held_ns is not None and (step_ms := accounts[0].throughput.step_ms):
            # Profiling stretches a step, and the waits in it.
            scale = min(step_ms * 1e6 / max(sum(met[0].causes_ns.values()), 1), 1)
            waits_ns, late_ns = waits_ns * scale, late_ns * scale
        result.waiting_ns += waits_ns / len(common)
        result.steps_late[int(late_ns.argmax())] += 1
        usual_ns = {
            cause: np.median([m.causes_ns.get(cause, 0) for m in met])
            for cause in Cause
            if cause not in NOT_OWN
        }
        for index in np.flatnonzero(late_ns).tolist():
            cause = max(
                usual_ns, key=lambda each: met[index].causes_ns.get(each, 0) - usual_ns[each]
            )
            result.blame(cause, index, late_ns[index] / len(common))
    return result


def _waits_in_step(met: list[RankStep]) -> tuple[Floats, Floats]:
    """How long each waited with nothing to compute, and how much of a wait each one caused."""
    exposed_ns = np.array([each.causes_ns.get(Cause.COMMUNICATION, 0) for each in met], float)
    lengths_ns = exposed_ns[:, None]
    if len({len(each.lengths_ns) for each in met}) == 1 and len(met[0].lengths_ns):
        lengths_ns = np.array([each.lengths_ns for each in met], float)
    extra_ns = lengths_ns - lengths_ns.min(0)
    waits_ns = np.minimum(extra_ns.sum(1), exposed_ns)
    late_ns = np.bincount(lengths_ns.argmin(0), extra_ns.sum(0), len(met))
    return waits_ns, late_ns * waits_ns.sum() / max(extra_ns.sum(), 1) / (len(met) - 1)


def _from_hooks(accounts: list[Account], result: Lateness) -> Floats | None:
    """A rank that a hook saw held up for longer than the others kept them waiting that long."""
    paces = [each.pace for each in accounts if each.pace]
    if len(paces) < len(accounts):
        return None
    count = min(len(each.steady) for each in paces)
    steady = np.all([each.steady[:count] for each in paces], axis=0)
    by_cause = {c: np.array([each.held_ns[c][:count] for each in paces]) for c in paces[0].held_ns}
    held_ns: Floats = sum(by_cause.values(), np.zeros((len(paces), count)))
    if steady.any():
        waits_ns = (held_ns.max(0) - held_ns)[:, steady]
        result.waiting_ns += waits_ns.mean(1)
        late, steps = held_ns.argmax(0)[steady], np.flatnonzero(steady)
        excess_ns = np.array([ns[late, steps] - ns[:, steps].mean(0) for ns in by_cause.values()])
        each_ns = waits_ns.sum(0) / (len(paces) - 1) / len(steps)
        for number, cause in enumerate(by_cause):
            rows = excess_ns.argmax(0) == number
            result.blame(cause, late[rows], each_ns[rows])
    work = np.array([each.work[:count] for each in paces])
    if (known := (work > 0).all(0)).any():
        work = work[:, known]
        result.unevenness = float(1 - work.mean() / work.max(0).mean())
        result.extra_work = np.maximum(work - work.mean(0), 0).sum(1)
    return held_ns
