"""Traces as people send them."""

import bz2
import gzip
import io
import lzma
import tarfile
import tempfile
import zipfile

import pytest
from planted import RECORDINGS
from traces import Trace

from whyidle import api
from whyidle.model.errors import InputError
from whyidle.readers import archives
from whyidle.readers.source import zstd


def trace_of(rank):
    return Trace(rank=rank).steps(lambda t: (t.fetch(3000), t.launch(1000), t.sync())).json()


def as_zip(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def as_tar(files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


PLAIN = trace_of(0)
COMPRESSIONS = {"xz": lzma.compress, "bz2": bz2.compress, "zst": zstd.compress}
FORMS = {name: compress(PLAIN) for name, compress in COMPRESSIONS.items()} | {
    "zip": as_zip({"trace.json": PLAIN}),
    "zip from macOS": as_zip(
        {"a/t.json": PLAIN, "__MACOSX/a/._t.json": b"\0\5", "a/README": b"Hi"}
    ),
    "gzip in zip": as_zip({"trace.json.gz": gzip.compress(PLAIN)}),
    "tar.gz": gzip.compress(as_tar({"./log/trace.json": PLAIN})),
    "tar.zst": zstd.compress(as_tar({"trace": PLAIN})),
    "UTF-16": PLAIN.decode().encode("utf-16"),
    "UTF-16 big-endian": ("\ufeff" + PLAIN.decode()).encode("utf-16-be"),
    "UTF-16 in gzip": gzip.compress(PLAIN.decode().encode("utf-16")),
}


@pytest.fixture
def explain(tmp_path, monkeypatch):
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))

    def explain(content):
        (tmp_path / "sent").write_bytes(content)
        return api.explain([tmp_path / "sent"])

    return explain


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_report_of_the_plain_file(explain, form):
    assert explain(FORMS[form]) == explain(PLAIN)


@pytest.mark.parametrize("form", [*COMPRESSIONS, "tar.gz", "zip"])
def test_a_cut_file_is_called_that(explain, form):
    with pytest.raises(InputError, match=r"sent is a cut or damaged .* Copy it again"):
        explain(FORMS[form][: len(FORMS[form]) * 2 // 3])


def test_the_files_of_an_archive_are_ranks_and_stay_inside_it(explain, tmp_path):
    names = ["../../0.json", f"{tmp_path}/1.json", "deep/2.json"]
    report = explain(as_tar({name: trace_of(rank) for rank, name in enumerate(names)}))
    assert [each.rank for each in report.devices] == [0, 1, 2]
    assert sorted(each.name for each in tmp_path.rglob("*")) == ["sent", "temporary"]


def test_saved_runs_in_an_archive_are_named_by_it(explain):
    names = ["slow_input.whyidle", "padding.whyidle"]
    report = explain(as_zip({name: (RECORDINGS / name).read_bytes() for name in names}))
    assert {*report.files, *report.other_jobs[0].files} == {f"sent/{name}" for name in names}


def test_an_archive_past_the_limits_is_refused(explain, monkeypatch):
    with pytest.raises(InputError, match="250 times as large"):
        explain(as_zip({"trace.json": bytes(2**26 + 2**21)}))
    monkeypatch.setattr(archives, "MOST_FILES", 2)
    with pytest.raises(InputError, match="holds over 2 files"):
        explain(as_zip(dict.fromkeys("abc", PLAIN)))
