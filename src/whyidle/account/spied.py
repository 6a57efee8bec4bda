"""The account of a job known only from stack samples. It is the host's time, not the device's."""

import re
from collections import Counter

import numpy as np

from whyidle.account.purposes import purposes
from whyidle.account.result import Account
from whyidle.account.track import Track
from whyidle.model.cause import Cause
from whyidle.model.columns import ABSENT, Ints
from whyidle.model.ledger import Ledger
from whyidle.model.recording import Process, Spied
from whyidle.model.report import Throughput
from whyidle.model.stacks import Frame, Stacks

# A stack that nearly every sample shares is the way into the training loop.
NEARLY_ALL = 0.97

_FETCHES = re.compile(r"^(async )?for\b.+\bin\b|\bnext\(")
_EVALUATES = re.compile(
    r"_?(run_|do_)?(eval|evaluat\w+|validat\w+|test)(_(loop|step|epoch|model))?"
)
_FEEDING_FILES = re.compile(r"tensorflow\w*/python/data/ops/iterator_ops\.py$")


def spied_account(process: Process, spied: Spied, stacks: Stacks) -> Account:
    account = Account(process, "cpu", Throughput(), is_sampled=True)
    span_ns = spied.end_ns - spied.start_ns
    if not len(spied.samples):
        account.ledger = Ledger(span_ns, {Cause.UNEXPLAINED: span_ns}, "trace")
        return account
    causes = _causes(spied, stacks)[spied.samples]
    causes[causes == ABSENT] = Cause.UNEXPLAINED
    edges_ns = np.linspace(spied.start_ns, spied.end_ns, len(causes) + 1).astype(np.int64)
    track = Track.constant(ABSENT)
    for cause in map(Cause, np.unique(causes).tolist()):
        chosen = causes == cause
        track = track.paint(edges_ns[:-1][chosen], edges_ns[1:][chosen], cause)
        account.lines[cause] = dict(Counter(spied.samples[chosen].tolist()))
    totals_ns = track.totals_ns(spied.start_ns, spied.end_ns)
    account.ledger = Ledger(span_ns, {Cause(c): ns for c, ns in totals_ns.items()}, "trace")
    account.track, account.judged_ns = track, (spied.start_ns, spied.end_ns)
    return account


def _causes(spied: Spied, stacks: Stacks) -> Ints:
    visits = Counter(node for stack in spied.samples.tolist() for node in stacks.nodes(stack))
    training = {node for stack in spied.training_stacks for node in stacks.nodes(stack)}
    training |= {
        node
        for node, count in visits.items()
        if count >= NEARLY_ALL * len(spied.samples) and _only_leads_in(stacks.leaf(node))
    }
    feeding = {
        node
        for node in visits.keys() - training
        if stacks.node_parent[node] in training or stacks.node_parent[node] == ABSENT
        if _FETCHES.search(stacks.leaf(node).code or "") and stacks.leaf(node).is_worth_naming
        if node not in spied.loops
        or "next(" in (stacks.leaf(node).code or "")
        or _calls_out(node, visits, stacks)
    }
    causes = purposes(stacks, training, feeding)
    for node in sorted(visits.keys() - training):
        frame, inherited = stacks.leaf(node), causes[stacks.node_parent[node]]
        # Evaluation has a loader of its own, whose time is not the training's input.
        if inherited == Cause.EVALUATION or (
            inherited == ABSENT and _EVALUATES.fullmatch(frame.function)
        ):
            causes[node] = Cause.EVALUATION
        elif inherited != ABSENT:
            causes[node] = inherited
        elif _FEEDING_FILES.search(frame.file):
            causes[node] = Cause.INPUT
        elif "gc.collect(" in (frame.code or ""):
            causes[node] = Cause.GC
    return causes


def _only_leads_in(frame: Frame) -> bool:
    """A job may spend nearly all its time on one fetch, and that is no way in."""
    is_fetch = _FETCHES.search(frame.code or "") or "collect(" in (frame.code or "")
    return frame.function in ("<module>", "main", "train", "fit", "run") and not is_fetch


def _calls_out(node: int, visits: Counter[int], stacks: Stacks) -> bool:
    """Whether this `for` line runs an iterator of the job's, and not just one over a tensor."""
    inner = (stacks.leaf(each) for each in visits if stacks.node_parent[each] == node)
    return any(frame.is_worth_naming or "data" in frame.file for frame in inner)
