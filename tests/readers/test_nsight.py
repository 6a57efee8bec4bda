import contextlib
import sqlite3

import pytest

from whyidle import api
from whyidle.model.errors import InputError

THREAD = 77 << 24 | 78


def write_export(path):
    """Six steps, each a wait of 3 ms for data and a kernel of 1 ms."""
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        database.executescript(
            """
            CREATE TABLE StringIds (id INTEGER PRIMARY KEY, value);
            INSERT INTO StringIds VALUES (1, 'cudaLaunchKernel_v7000'), (2, 'gemm'), (3, 'secret');
            CREATE TABLE NVTX_EVENTS (start, end, text, textId, globalTid);
            CREATE TABLE CUPTI_ACTIVITY_KIND_RUNTIME (start, end, globalTid, correlationId, nameId);
            CREATE TABLE CUPTI_ACTIVITY_KIND_KERNEL
                (start, end, globalPid, deviceId, streamId, correlationId, demangledName);
            """
        )
        for step in range(6):
            at = 10**6 + step * 4_020_000
            for table, row in (
                ("NVTX_EVENTS", (at, at + 4_020_000, f"step {step}", None, THREAD)),
                ("NVTX_EVENTS", (at, at + 3_000_000, "data loading", None, THREAD)),
                ("NVTX_EVENTS", (at, None, None, None, THREAD)),
                (
                    "NVTX_EVENTS",
                    (at + 3_000_000, at + 3_010_000, "aten::mm, op_id = 4", None, THREAD),
                ),
                ("CUPTI_ACTIVITY_KIND_RUNTIME", (at + 3_005_000, at + 3_010_000, THREAD, step, 1)),
                (
                    "CUPTI_ACTIVITY_KIND_KERNEL",
                    (at + 3_015_000, at + 4_015_000, 77 << 24, 0, 7, step, 2),
                ),
            ):
                database.execute(f"INSERT INTO {table} VALUES ({','.join('?' * len(row))})", row)


def test_an_export_is_explained_and_left_as_it_was(shell):
    path = shell.folder / "run #1?.sqlite"
    write_export(path)
    before = path.read_bytes()
    outcome = shell.whyidle("explain", path, "-o", "report.json")
    assert (outcome.report["verdict"], outcome.report["throughput"]["steps"]) == ("slow-input", 6)
    assert outcome.report["devices"][0]["activity_ms"] == 6
    assert path.read_bytes() == before and "secret" not in str(outcome.report)
    path.write_bytes(before[:5000])
    with pytest.raises(InputError, match="cut or damaged"):
        api.explain([path])


def test_a_report_gets_its_export_command(shell):
    (shell.folder / "my run.nsys-rep").write_bytes(b"\0\1")
    outcome = shell.whyidle("explain", "my run.nsys-rep")
    assert outcome.code == 2
    assert "nsys export --type sqlite --output 'my run.sqlite' 'my run.nsys-rep'" in outcome.stderr


def test_corpus(corpus):
    reports = {path.stem: api.explain([path]) for path in (corpus / "nsys").iterdir()}
    assert all(each.verdict != "healthy" for each in reports.values())
    assert not reports["nogpu_nvtx_only_titan_rtx"].devices
    two = reports["pytorch_2gpu_h100_1s_mostly_idle"].devices
    assert [each.ledger.causes_ms["compute"] for each in two] == pytest.approx([22, 22], abs=2)
