"""Every reader gives a report or a clear error, whatever is done to valid input."""

import contextlib
import functools
import gzip
import io
import json
import sqlite3
import tempfile
import zipfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from readers.test_nsight import write_export
from readers.test_profiles import session_timeline
from readers.test_rank_traces import write_job
from whyidle import jobs, reports
from whyidle.model.errors import InputError
from whyidle.reports import screen

FIXTURES = Path(__file__).parents[1] / "fixtures"
ODD_VALUES = [None, "", "x", -1, 0, 7, 1e30, 2**40, 2**70, [], {}, True, 0.5]
SMI = "index, name, utilization.gpu [%], memory.used [MiB]\n0, T4, 12 %, 9 MiB\n1, T4, 0 %, 8 MiB\n"
DMON = "# gpu pwr gtemp sm mem\n# Idx W C % %\n0 70 50 12 3\n0 71 50 90 9\n"
XML = (
    '<?xml version="1.0" ?><nvidia_smi_log><driver_version>535.1</driver_version><gpu id="0">'
    "<product_name>T4</product_name><utilization><gpu_util>12 %</gpu_util></utilization></gpu>"
    "</nvidia_smi_log>"
)
TABLE = """| NVIDIA-SMI 535.104.05    Driver Version: 535.104.05    CUDA Version: 12.2 |
|   0  Tesla T4            Off | 00000000:00:04.0 Off |                    0 |
| N/A   50C    P0    27W /  70W |    900MiB / 15360MiB |     12%      Default |
"""


@functools.cache
def valid(kind):
    if kind in ("query", "dmon", "xml", "table"):
        return {"query": SMI, "dmon": DMON, "xml": XML, "table": TABLE}[kind].encode()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_job(folder, 1, lambda rank, step: 3000)
        write_export(folder / "export")
        path = {
            "kineto": folder / "rank0.json",
            "nsight": folder / "export",
            "timeline": session_timeline(folder, 3000),
            "xplane": FIXTURES / "jax_cpu.xplane.pb",
            "chrome": FIXTURES / "jax_cpu.trace.json.gz",
            "recording": FIXTURES / "format1_torch.whyidle",
        }[kind]
        return gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()


def explain(content):
    with tempfile.NamedTemporaryFile() as file:
        file.write(content)
        file.flush()
        report, get_detail = jobs.explain_in_detail([Path(file.name)], print)
        assert screen.plain_text(report)
        for name in reports.FORMATS:
            assert reports.format_for(Path(f"report{name}"))(report, get_detail)


def mutated_json(data, content):
    root = holder = json.loads(content)
    while True:
        key = data.draw(
            st.sampled_from(list(holder) if isinstance(holder, dict) else range(len(holder)))
        )
        if not (
            isinstance(holder[key], dict | list) and holder[key] and data.draw(st.integers(0, 9))
        ):
            holder[key] = data.draw(st.sampled_from(ODD_VALUES))
            return json.dumps(root).encode()
        holder = holder[key]


KINDS = [
    "kineto",
    "nsight",
    "timeline",
    "xplane",
    "chrome",
    "recording",
    "query",
    "dmon",
    "xml",
    "table",
]
QUICK = settings(max_examples=40)


@pytest.mark.parametrize("kind", KINDS)
def test_the_inputs_are_valid(kind):
    explain(valid(kind))


@pytest.mark.parametrize("kind", KINDS)
@QUICK
@given(st.data())
def test_bytes(kind, data):
    content = valid(kind)
    at = data.draw(st.integers(0, len(content)))
    new = data.draw(st.binary(max_size=3) | st.sampled_from([b"9" * 30, b"-", b"\n", b"1e999"]))
    cut = data.draw(st.sampled_from([0, len(new), len(new), 40, len(content)]))
    with contextlib.suppress(InputError):
        explain(content[:at] + new + content[at + cut :])


@pytest.mark.parametrize("kind", ["kineto", "timeline", "chrome"])
@QUICK
@given(st.data())
def test_values(kind, data):
    with contextlib.suppress(InputError):
        explain(mutated_json(data, valid(kind)))


@QUICK
@given(st.data())
def test_values_in_a_recording(data):
    changed = io.BytesIO()
    with (
        zipfile.ZipFile(io.BytesIO(valid("recording"))) as old,
        zipfile.ZipFile(changed, "w") as new,
    ):
        for name in old.namelist():
            new.writestr(
                name, mutated_json(data, old.read(name)) if "json" in name else old.read(name)
            )
    with contextlib.suppress(InputError):
        explain(changed.getvalue())


@QUICK
@given(st.data())
def test_values_in_an_export(data):
    with tempfile.NamedTemporaryFile() as file:
        write_export(file.name)
        with contextlib.closing(sqlite3.connect(file.name)) as database, database:
            tables = ["NVTX_EVENTS", "CUPTI_ACTIVITY_KIND_RUNTIME", "CUPTI_ACTIVITY_KIND_KERNEL"]
            table = data.draw(st.sampled_from(tables))
            columns = [each[0] for each in database.execute(f"SELECT * FROM {table}").description]
            column = data.draw(st.sampled_from(columns))
            value = data.draw(st.sampled_from([None, "x", -1, 0, 2**62, 1e30, b"\xff"]))
            database.execute(f"UPDATE {table} SET {column} = ? WHERE rowid = 2", [value])
        with contextlib.suppress(InputError):
            explain(Path(file.name).read_bytes())
