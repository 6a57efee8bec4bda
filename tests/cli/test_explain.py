import codecs
import contextlib
import gzip
import io
import json
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.console import Console
from traces import Trace

from whyidle import api
from whyidle.model.errors import InputError
from whyidle.model.stacks import Stacks
from whyidle.readers import kineto, source, storage
from whyidle.reports import terminal
from whyidle.reports.text import write

TRACE = Trace().steps(lambda trace: (trace.fetch(3000), trace.launch(1000)), 4)
GOOD = TRACE.json()


def zipped(name, content):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(name, content)
    return buffer.getvalue()


BAD = {
    "is empty": b"",
    "is empty.": gzip.compress(b" \n"),
    "ends in the middle": GOOD[:-200],
    "cut or damaged compressed": gzip.compress(GOOD)[:-40],
    "not valid JSON": GOOD.replace(b"}]}", b"},]}"),
    "JSON, but not a profiler": b'{"learning_rate": 0.1}',
    "holds no PyTorch operators": b'{"traceEvents": []}',
    "is not a PyTorch profiler trace": b"\x89PNG\r\n",
    "a PyTorch checkpoint": zipped("model/data.pkl", "x"),
    "damaged recording": zipped(storage.MANIFEST, "{}")[:-10],
    "Upgrade whyidle": zipped(storage.MANIFEST, '{"format_version": 99, "recording": {}}'),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_gets_one_line_and_exit_code_2(shell, message):
    (shell.folder / "input").write_bytes(BAD[message])
    outcome = shell.whyidle("explain", "input")
    assert outcome.code == 2 and message in outcome.stderr and outcome.stderr.count("\n") == 1


def test_a_missing_file_and_an_empty_folder(tmp_path):
    with pytest.raises(InputError, match="No such file"):
        api.explain([tmp_path / "missing.json"])
    with pytest.raises(InputError, match="holds no saved run"):
        api.explain([tmp_path])


def test_input_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(source, "LARGEST_UNPACKED_BYTES", 1000)
    (tmp_path / "trace").write_bytes(gzip.compress(GOOD))
    with pytest.raises(InputError, match="unpacked"):
        api.explain([tmp_path / "trace"])


@pytest.mark.parametrize("target", ["trace.json", "."])
def test_the_report_never_overwrites_its_input(shell, target):
    (shell.folder / "trace.json").write_bytes(GOOD)
    assert shell.whyidle("explain", target, "-o", "./trace.json").code == 2
    assert (shell.folder / "trace.json").read_bytes() == GOOD


def test_standard_input(shell):
    outcome = shell.whyidle("explain", "-", "-o", "report.json", input=GOOD.decode())
    assert outcome.report["verdict"] == "slow-input" and "1. slow-input" in outcome.stdout


@pytest.mark.parametrize(
    "content",
    [
        gzip.compress(GOOD),
        codecs.BOM_UTF8 + GOOD,
        json.dumps(json.loads(GOOD), indent=1).replace("\n", "\r\n").encode(),
        GOOD.replace(b'"tid": 1', b'"tid": "1"').replace(b'"kernel"', b'"Kernel"'),
        GOOD.replace(b"cuda_runtime", b"Runtime").replace(b"user_annotation", b"Operator"),
        GOOD.replace(b"cudaLaunch", b"hipExtModuleLaunch"),
    ],
    ids=["gzip", "BOM", "CRLF", "old kernels", "old host events", "ROCm"],
)
def test_other_spellings_give_the_same_report(tmp_path, content):
    (tmp_path / "trace").write_bytes(content)
    assert api.explain([tmp_path / "trace"]) == TRACE.report()


def test_a_saved_trace_gives_the_same_report(tmp_path):
    storage.save(TRACE.recording(), tmp_path)
    assert api.explain([tmp_path]) == TRACE.report()


def test_fractional_epoch_times_keep_their_nanoseconds():
    event = b'{"ph": "X", "cat": "kernel", "name": "k", "ts": 1712195495505583.%s, "dur": 0.001}'
    content = b"[%s, %s]" % (event % b"001", event % b"104")
    assert (
        api.diagnose(kineto.read(source.of_bytes(content), Stacks())).devices[0].activity_span_ms
        == 104e-6
    )


ODD_VALUES = [None, "", "x", -1, 0, 1e30, 2**70, [], {}, True, 0.5]


@given(st.data())
def test_a_mutated_trace_gives_a_report_or_a_clear_error(data):
    trace = json.loads(GOOD)
    event = data.draw(st.sampled_from(trace["traceEvents"]))
    holder = data.draw(
        st.sampled_from([event, event["args"] or event, trace["deviceProperties"][0]])
    )
    holder[data.draw(st.sampled_from(sorted(holder)))] = data.draw(st.sampled_from(ODD_VALUES))
    with contextlib.suppress(InputError):
        assert api.diagnose(
            kineto.read(source.of_bytes(json.dumps(trace).encode()), Stacks())
        ).summary


def test_text_from_a_trace_stays_text_and_the_report_fits_a_screen():
    trace = Trace({"id": 0, "name": "[red]GPU[/]\x1b[2J"})
    report = trace.steps(lambda trace: (trace.fetch(3000), trace.launch(1000))).report()
    console = Console(file=io.StringIO(), width=80, force_terminal=True, color_system=None)
    write(terminal.report_parts(report, "█░"), console)
    text = console.file.getvalue()
    assert "[red]GPU[/]\\x1b[2J" in text and "\x1b" not in text
    assert len(text.splitlines()) <= 24 and max(map(len, text.splitlines())) <= 80
