from types import SimpleNamespace

import pytest
from planted import RECORDINGS

from tune.made_up_job import World
from whyidle import api, readers
from whyidle.fixes import FIXES
from whyidle.fixes.entry import Candidate
from whyidle.model.plan import LoaderIdentity, Setup
from whyidle.model.terms import JobTerms
from whyidle.model.trial import TrainingLoader
from whyidle.tune import budget, series
from whyidle.tune.blocks import Rhythm
from whyidle.tune.candidates import candidates
from whyidle.tune.runner import Runner


@pytest.mark.parametrize(
    ("ratios", "labels"),
    [((1.2, 1.1), ["workers=2", "threads=1"]), ((1.2, 2.5), None), ((0, 0), None)],
)
def test_workers_that_fall_short_get_cores_of_their_own(ratios, labels):
    changes = [Setup({"workers": count}) for count in "24"]
    candidate = Candidate(changes[:1], "finding", "workers", (1.6, 4.6), Setup({"threads": "1"}))
    entries = [SimpleNamespace(change=c, ratio=r) for c, r in zip(changes, ratios, strict=True)]
    joined = series.with_partner(candidate, entries)
    assert (joined and joined.labels) == labels


@pytest.mark.parametrize(
    ("name", "workers", "on_gpu", "expected"),
    [
        ("slow_storage", 2, False, ["workers=4", "prefetch=8", "workers=0"]),
        ("launch_bound", 0, True, ["batch_size=64"]),
        ("slow_input", 0, False, ["workers=2", "workers=2 persistent_workers=true"]),
        ("logging_stall__callback", 0, True, ["mixed_precision=bf16"]),
    ],
)
def test_what_is_tried_first_for_a_recorded_fault(name, workers, on_gpu, expected):
    recording = readers.read_file(RECORDINGS / f"{name}.whyidle")
    loader = TrainingLoader(workers, False, 32, 1000, LoaderIdentity("Rows", "", True))
    result = SimpleNamespace(peak_bytes=1, world_size=1)
    examined = SimpleNamespace(
        recording=recording,
        report=api.diagnose(recording),
        run=recording.processes[0].run,
        diagnosis=SimpleNamespace(loader=loader, restart_share=0, result=result),
        rhythm=SimpleNamespace(step_s=0.05),
        on_gpu=on_gpu,
    )
    found, runner = candidates(examined, JobTerms()), Runner(World({}), 600)
    ranked = budget.in_order(runner, found, Rhythm(0.05, 1, True))
    offered = list(dict.fromkeys(" ".join(each.changes[0].labels) for each in ranked))
    assert offered[: len(expected)] == expected


@pytest.mark.parametrize(("threads", "is_tried"), [(32, True), (2, False)])
def test_more_threads_than_cores_are_tried_even_with_no_finding(threads, is_tried):
    job = SimpleNamespace(threads=threads, cores=2, workers=0, on_gpu=False, rules=[])
    assert bool(FIXES["threads"].guess(job)) == is_tried
