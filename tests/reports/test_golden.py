"""Whole reports, pinned. After a change that is meant, run this file with --repin."""

from pathlib import Path

import pytest
from planted import RECORDINGS
from traces import explained

from reports.test_consistency import assert_consistent
from whyidle.model.errors import InputError
from whyidle.reports.screen import plain_text

GOLDEN = Path(__file__).parents[1] / "golden"


@pytest.fixture
def assert_pinned(request):
    def compare(name, lines):
        text = "".join(f"{line}\n" for line in lines)
        if request.config.option.repin:
            (GOLDEN / name).write_text(text)
        assert text.splitlines() == (GOLDEN / name).read_text().splitlines()

    return compare


def test_reports_of_the_planted_jobs(assert_pinned):
    paths = sorted(RECORDINGS.glob("*.whyidle"))
    assert_pinned("recordings.txt", [f"==> {p.stem}\n{plain_text(explained(p))}" for p in paths])


def figures(report):
    """Only our own results: no text from the file itself."""
    yield f"  {report.verdict}, steps: {report.throughput.steps}, notes: {len(report.notes)}"
    for each in report.findings:
        lines = [place.line for place in each.where]
        yield f"  {each.rule}: {each.share or 0:.3f}, at most {each.at_most}, lines {lines}"
    for device in (each for each in report.devices if each.ledger):
        ledger = device.ledger
        shares = [f"{cause} {ms / ledger.span_ms:.3f}" for cause, ms in ledger.causes_ms.items()]
        yield f"  rank {device.rank} {device.id}: {', '.join(shares)}"


def test_reports_of_the_corpus(assert_pinned, corpus):
    """Files that the corpus has gained since are left out, until they are pinned too."""
    pinned = [
        line[4:] for line in (GOLDEN / "corpus.txt").read_text().splitlines() if line[0] == "="
    ]
    lines = []
    for name in (each for each in pinned if (corpus / each).exists()):
        try:
            report = explained(corpus / name)
        except InputError:
            lines += [f"==> {name}", "  refused"]
            continue
        assert_consistent(report)
        lines += [f"==> {name}", *figures(report)]
    assert len(pinned) > 50
    assert_pinned("corpus.txt", lines)
