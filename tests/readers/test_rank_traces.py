import gzip
import io
import json

import pytest
from rich.console import Console
from traces import Trace, rules

from whyidle import api
from whyidle.model.errors import InputError
from whyidle.readers import source
from whyidle.reports import terminal
from whyidle.reports.text import write


def write_job(folder, ranks, fetch_us, transfer_us=200, name="rank"):
    """`fetch_us(rank, step)` holds a rank up. Each has a clock of its own."""
    traces = [Trace(rank=rank) for rank in range(ranks)]
    for step in range(6):
        starts = [each.now for each in traces]
        for rank, trace in enumerate(traces):
            trace.fetch(fetch_us(rank, step))
            trace.launch(4000)
        meeting = max(each.gpu_free for each in traces)
        for trace, start in zip(traces, starts, strict=True):
            trace.launch(meeting - trace.gpu_free + transfer_us, "ncclKernel_AllReduce")
            trace.sync()
            trace.add("user_annotation", f"ProfilerStep#{step}", start, trace.now - start)
    for rank, trace in enumerate(traces):
        for event in trace.events:
            event["ts"] += 987_654_321 * (rank % 7)
        content = json.loads(trace.json())
        content["distributedInfo"]["world_size"] = ranks
        (folder / f"{name}{rank}.json").write_text(json.dumps(content))


def test_waiting_is_told_from_transfer_whatever_the_clocks(tmp_path):
    write_job(tmp_path, 4, lambda rank, step: 3010 if rank == 2 else 10)
    report = api.explain([tmp_path])
    first = report.findings[0]
    assert (first.rule, first.ranks, first.evidence["cause"]) == ("straggler", [2], "input")
    assert "exposed-communication" not in rules(report)
    assert [each.collectives.waiting_ms for each in report.devices] == pytest.approx([3, 3, 0, 3])
    assert [each.collectives.transfer_ms for each in report.devices] == pytest.approx(
        [0.2] * 4, abs=0.15
    )
    assert first.at_most == pytest.approx(7.2 / 4.2, rel=0.02)


def test_a_late_rank_that_changes(tmp_path):
    write_job(tmp_path, 3, lambda rank, step: 3010 if rank == step % 3 else 10)
    first = api.explain([tmp_path]).findings[0]
    assert (first.rule, first.ranks, first.evidence["late_rank"]) == ("straggler", [0, 1, 2], None)


def test_a_slow_link_is_no_straggler(tmp_path):
    write_job(tmp_path, 4, lambda rank, step: 10, transfer_us=3000)
    assert rules(api.explain([tmp_path])) == ["exposed-communication"]


def test_missing_and_cut_ranks_are_named(tmp_path):
    write_job(tmp_path, 5, lambda rank, step: 3010 if rank == 4 else 10)
    (tmp_path / "rank1.json").unlink()
    (tmp_path / "rank2.json").write_bytes((tmp_path / "rank2.json").read_bytes()[:900])
    report = api.explain([tmp_path])
    assert report.findings[0].ranks == [4]
    assert "rank2.json ends in the middle" in report.notes[0]
    assert report.notes[1].startswith("Ranks 1–2 of 5 are missing")


def test_jobs_in_one_folder_are_reported_apart(shell):
    write_job(shell.folder, 3, lambda rank, step: 3010 * (rank == 1), name="a")
    write_job(shell.folder, 2, lambda rank, step: 10, name="b")
    outcome = shell.whyidle("explain", ".", "-o", "report.json")
    (other,) = outcome.report["other_jobs"]
    assert (outcome.report["verdict"], len(outcome.report["files"])) == ("straggler", 3)
    assert (other["verdict"], other["files"]) == ("healthy", ["b0.json", "b1.json"])
    assert "Another job, in b0.json" in outcome.stdout


@pytest.mark.slow
def test_a_thousand_ranks_fit_one_screen(tmp_path):
    write_job(tmp_path, 1000, lambda rank, step: 3010 if rank == 617 else 10)
    report = api.explain([tmp_path])
    console = Console(file=io.StringIO(), width=80, force_terminal=True, color_system=None)
    write(terminal.report_parts(report, "█░"), console)
    assert "rank 617" in report.summary and len(report.devices) == 1000
    assert len(console.file.getvalue().splitlines()) <= 24


def test_the_corpus_ranks(corpus):
    folder = api.explain([corpus / "kineto/dlrm_v100_8ranks"])
    merged = api.explain(
        [corpus / "kineto/training_4ranks_merged_in_one_file_rocm.pt.trace.json.gz"]
    )
    for report, count in ((folder, 8), (merged, 4)):
        assert [each.rank for each in report.devices] == [*range(count)]
        assert "straggler" in rules(report) and not report.other_jobs


@pytest.mark.parametrize(
    ("start", "filler", "message"),
    [
        (b'{"traceEvents": [', b" ", "times as large unpacked"),
        (b'{"traceEvents": [', b'{"ph": "X", "name": "a"},', "times as large unpacked"),
        (b"", b"\0", "times as large unpacked"),
        (b'{"traceEvents": [{}, {}, {"x":', b"[", "nested|times as large"),
    ],
)
@pytest.mark.long
def test_bombs_are_refused(tmp_path, start, filler, message):
    packed = gzip.compress(filler * (2**24 // len(filler)))
    (tmp_path / "bomb.gz").write_bytes(gzip.compress(start) + 1000 * packed)
    with pytest.raises(InputError, match=message):
        api.explain([tmp_path / "bomb.gz"])


def test_deep_nesting_is_refused(tmp_path):
    (tmp_path / "deep").write_bytes(b'{"traceEvents": [{"x":' + b"[" * 10**5)
    with pytest.raises(InputError, match="nested"):
        api.explain([tmp_path / "deep"])


@pytest.mark.parametrize("chunk_bytes", [61, 500])
def test_a_trace_read_in_pieces_gives_the_same_report(tmp_path, monkeypatch, chunk_bytes):
    trace = Trace().steps(lambda trace: (trace.fetch(3000), trace.launch(1000, "a}, {b")))
    trace.events[3]["args"]["lists"] = [{}, {}, {}]
    content = {"traceEvents": trace.events, "deviceProperties": [trace.gpu, {"id": 1}, {"id": 2}]}
    (tmp_path / "trace").write_text(json.dumps(content))
    expected = api.explain([tmp_path / "trace"])
    monkeypatch.setattr(source, "CHUNK_BYTES", chunk_bytes)
    assert api.explain([tmp_path / "trace"]) == expected
    assert expected.devices[0].name == trace.gpu["name"]
