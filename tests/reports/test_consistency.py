"""No report contradicts itself, in any format."""

import html
import re
from pathlib import Path

import pytest
from planted import RECORDINGS
from traces import explained

from whyidle.reports import format_for
from whyidle.reports.screen import plain_text

SLIPS = re.compile(
    r"(?<![\w.,-])1 (stall|step|rank|worker|batche|sample|other|job|core|update|thread|file)s\b"
    r"|at most 100% busy|\b(nan|inf|None)\b ?(%|ms|×)|(?<![\w-])-[\d.]+ ?(%|ms|×)|at most 1\.00?×"
)


def texts_of(report):
    assert format_for(Path("report.json"))(report, lambda: None)
    yield plain_text(report)
    yield format_for(Path("report.md"))(report, lambda: None).decode()
    page = format_for(Path("report.html"))(report, lambda: None).decode()
    yield html.unescape(re.sub(r"(?s)<(script|style|title).*?</\1>|<[^>]*>", "", page))


def assert_consistent(report):
    gains = [each.at_most for each in report.findings if each.at_most]
    assert report.next
    assert report.verdict in ([each.rule for each in report.findings[:1]] or ["healthy", "unknown"])
    if report.ceiling and report.ceiling.at_most:
        assert report.ceiling.at_most >= max(gains, default=1)
    for each in report.findings:
        assert not each.predicted or each.predicted[0] <= each.predicted[1] <= each.at_most + 0.01
        assert each.advice and len(set(each.advice)) == len(each.advice)
    if report.shown_device is not None:
        ledger = report.devices[report.shown_device].ledger
        shares = {cause: 100 * ms / ledger.span_ms for cause, ms in ledger.causes_ms.items()}
        busy = sum(shares.get(each, 0) for each in ("compute", "copy", "communication"))
        for pattern, share in (("computes", shares.get("compute", 0)), ("is idle", 100 - busy)):
            for said in re.findall(pattern + r" (\d+)%", report.summary):
                assert int(said) == pytest.approx(share, abs=0.51), report.summary
        if report.compute:
            for parts in filter(None, (report.compute.modules, report.compute.operators)):
                total_ms = sum(each.ms for each in parts) * (ledger.steps or 1)
                assert total_ms == pytest.approx(ledger.causes_ms["compute"], rel=0.01)
    for text in texts_of(report):
        assert not SLIPS.search(text), text
        words = " ".join(text.split())
        assert " ".join(report.summary.split()[:8]) in words
        each = [float(n) for n in re.findall(r"([\d.]+)× faster without it", words)]
        assert each == pytest.approx(gains[: len(each)], abs=0.051)
        for together in re.findall(r"all of these: at most ([\d.]+)×", words):
            assert float(together) >= max(each, default=1)


@pytest.mark.parametrize("path", sorted(RECORDINGS.iterdir()), ids=lambda path: path.stem)
def test_a_planted_jobs_report(path):
    assert_consistent(explained(path))
