from types import SimpleNamespace

import pytest

from whyidle.fixes.entry import Candidate
from whyidle.model.plan import Setup
from whyidle.tune import series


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
