"""The account of a job known only from stack samples. It is the host's time, not the device's."""

import re
from collections import Counter

import numpy as np

from whyidle.account.apportion import apportion
from whyidle.account.classify_stacks import classify_stacks
from whyidle.account.machine import gpu_views
from whyidle.account.profile import causes_in
from whyidle.account.result import Account, Profile
from whyidle.account.track import Track
from whyidle.model.cause import Cause
from whyidle.model.columns import ABSENT, Ints
from whyidle.model.recording import Attached, Process, Recording
from whyidle.model.report import Throughput
from whyidle.model.stacks import Frame, Stacks
from whyidle.readers.known_code import fetches_batch

# A stack that nearly every sample shares is the way into the training loop.
NEARLY_ALL = 0.97

_FETCHES = re.compile(r"^(async )?for\b.+\bin\b|\bnext\(")
_EVALUATES = re.compile(
    r"_?(run_|do_)?(eval|evaluat\w+|validat\w+|test)(_(loop|step|epoch|model))?"
)


def attached_account(process: Process, attached: Attached, recording: Recording) -> Account:
    causes, period_ns = (
        _causes(attached, recording.stacks)[attached.samples],
        (attached.start_ns, attached.end_ns),
    )
    causes[causes == ABSENT] = Cause.UNEXPLAINED
    edges_ns = np.linspace(*period_ns, len(causes), endpoint=False).astype(np.int64)
    track = Track.of(edges_ns, causes, Cause.UNEXPLAINED).simplified()
    # Stacks do not show the device, so the process is taken to train on its busiest.
    used = [view for view in gpu_views(recording, []) if view.used_by_job]
    own = [view for view in used if any(each.pid == attached.pid for each in view.computing)]
    view = max(own or used, key=lambda view: view.utilization or 0, default=None)
    return Account(
        process,
        view.id if view else "cpu",
        Throughput(),
        view.gpu.name if view else None,
        apportion(period_ns[1] - period_ns[0], "trace", causes_in(track, *period_ns), {}),
        lines={
            Cause(c): dict(Counter(attached.samples[causes == c].tolist()))
            for c in set(causes.tolist())
        },
        profile=Profile(track, judged_ns=period_ns),
        is_sampled=True,
    )


def _causes(attached: Attached, stacks: Stacks) -> Ints:
    visits = Counter(node for stack in attached.samples.tolist() for node in stacks.nodes(stack))
    training = stacks.all_nodes(attached.training_stacks)
    training |= {
        node
        for node, count in visits.items()
        if count >= NEARLY_ALL * len(attached.samples) and _only_leads_in(stacks.leaf(node))
    }
    feeding = {
        node
        for node in visits.keys() - training
        if stacks.node_parent[node] in training or stacks.node_parent[node] == ABSENT
        if _FETCHES.search(stacks.leaf(node).code or "") and stacks.leaf(node).is_worth_naming
        if node not in attached.loops
        or "next(" in (stacks.leaf(node).code or "")
        or _calls_out(node, visits, stacks)
    }
    causes = classify_stacks(stacks, training, feeding)
    for node in sorted(visits.keys() - training):
        frame, inherited = stacks.leaf(node), causes[stacks.node_parent[node]]
        # Evaluation has a loader of its own, whose time is not the training's input.
        if inherited == Cause.EVALUATION or (
            inherited == ABSENT and _EVALUATES.fullmatch(frame.function)
        ):
            causes[node] = Cause.EVALUATION
        elif inherited != ABSENT:
            causes[node] = inherited
        elif fetches_batch(frame):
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
