"""Picks from a job's journals the stack samples since it last did anything."""

from whyidle.model.recording import Samples, Standstill
from whyidle.probe.core import records
from whyidle.readers.journal import Journal

LEAST_NS = 10 * 10**9
MOST_SAMPLES = 1500


def standstills_of(journals: list[Journal]) -> list[Standstill]:
    known = [each for each in journals if each.role and each.all(records.Sample)]
    starting = [each for each in known if each.role == "starting"]
    launchers = {each.who.parent_pid for each in starting}
    training = [each for each in known if each.role == "trainer"]
    training = training or [each for each in starting if each.who.pid not in launchers]
    if not training:
        return []
    since_ns = max(map(_last_active_ns, training))
    if max(each.all(records.Sample)[-1].at_ns for each in training) < since_ns + LEAST_NS:
        return []
    ranked = [each.who.rank for each in training]
    found = []
    for journal in training + [each for each in known if each.role == "worker"]:
        latest = [each for each in journal.all(records.Sample) if each.at_ns > since_ns]
        rows = [each._replace(stack=journal.stack(each.stack)) for each in latest[-MOST_SAMPLES:]]
        who, samples = journal.who, Samples.from_rows(rows)
        if journal.role == "worker":
            found += [Standstill(who.pid, samples, worker_of=who.parent_pid)] * bool(rows)
        elif rows or (who.rank is not None and ranked.count(who.rank) == 1):
            found.append(Standstill(who.pid, samples, who.rank))
    return found


def _last_active_ns(journal: Journal) -> int:
    times_ns = [each.end_ns for each in journal.steps[-1:]]
    times_ns += [each.end_ns for each in journal.all(records.Span)[-1:] if each.cause != "gc"]
    times_ns += [each.at_ns for each in journal.all(records.Active)[-1:]]
    return max(times_ns, default=0)
