"""Text from nvidia-smi, top and iostat, as saved or pasted. A new form is one line in FORMS."""

import codecs
import functools
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from whyidle.model.errors import InputError
from whyidle.model.recording import Recording
from whyidle.model.sensors import Machine
from whyidle.model.stacks import Stacks
from whyidle.readers.smi import dmon, host_tools, query, summaries, table, xml
from whyidle.readers.smi.readings import Readings
from whyidle.readers.source import Source

LARGEST_BYTES = 64 * 2**20
# The fullest first. Only one is read, since two forms may number the GPUs differently.
FORMS = (xml.read, table.read, dmon.read, summaries.read_gpustat, summaries.read_rocm_smi)

_MARKDOWN_ESCAPE = re.compile(r"\\(?=[#|_*+=\[\]<>-])")
ONE_FORM = "Of several forms of nvidia-smi's output, only the one with most readings was read."

LOG_COMMAND = (
    "nvidia-smi --query-gpu=timestamp,index,name,utilization.gpu,memory.used,memory.total "
    "--format=csv -l 1"
)
_OTHER_FORMS = [
    (r"NVSMI LOG", "is the text form of nvidia-smi -q. Use nvidia-smi -q -x."),
    (r"gpu\s{1,20}pid\s{1,20}type\s{1,20}(sm|fb)", "is from nvidia-smi pmon. Use nvidia-smi dmon."),
    (r"DCGM_FI_", f"holds DCGM metrics, which are not read. Use: {LOG_COMMAND}"),
    (r"\bpid, |, pid\b", f"lists processes (--query-compute-apps), not GPUs. Use: {LOG_COMMAND}"),
    (
        r"NVIDIA-SMI has failed|Failed to initialize NVML|No devices were found",
        "shows that nvidia-smi cannot reach a GPU. On that machine, run: whyidle check",
    ),
    (
        r"NVIDIA-SMI|<nvidia_smi_log",
        "is cut before its first GPU. Copy all that nvidia-smi prints.",
    ),
    (r"utilization\.gpu", f"has a CSV header and no row that fits it. Use: {LOG_COMMAND}"),
    (
        r"\A[^\n]{0,200}\d( %| MiB| W)?, ?\d[^\n]{0,400}(\n|\Z)",
        f"is a CSV with no header, so its columns are unknown. Leave out noheader: {LOG_COMMAND}",
    ),
]
UNKNOWN_KIND = (
    "is not a PyTorch profiler trace (.json or .json.gz), a run saved with --save, or the output "
    "of nvidia-smi (its table, -q -x, --query-gpu as CSV with a header, or dmon), gpustat or "
    "rocm-smi."
)


@dataclass
class Text:
    """One file: the rows of its CSV, and all else in it."""

    log: query.Log
    rest: str


def text_of(file: Source) -> Text:
    log, others, unfinished = query.Log(), [], ""
    encoding = json.detect_encoding(file.head)
    for piece in codecs.iterdecode(_pieces(file), encoding, errors="replace"):
        lines, newline, unfinished = (unfinished + piece.replace("\xa0", " ")).rpartition("\n")
        others.append("".join(log.take((lines + newline).splitlines(keepends=True))))
    return Text(log, "".join([*others, *log.take(unfinished.splitlines(keepends=True))]))


def _pieces(file: Source) -> Iterator[bytes]:
    size_bytes, read_bytes = file.plain_path.stat().st_size if file.plain_path else 0, 0
    for chunk in file.chunks():
        read_bytes += len(chunk)
        if max(size_bytes, read_bytes) > LARGEST_BYTES:
            raise InputError(
                f"is no trace, and too large for text, at over {LARGEST_BYTES // 2**20} MiB. Give "
                "the last part of a log."
            )
        yield chunk


def read(texts: Sequence[Text], stacks: Stacks) -> Recording:
    for earlier, later in itertools.pairwise(texts):
        if earlier.log.has_header and not later.log.has_header:  # A log that was split.
            later.log.continue_from(earlier.log)
            later.rest = "".join(later.log.take(later.rest.splitlines(keepends=True)))
    text = _MARKDOWN_ESCAPE.sub("", "\n".join(each.rest for each in texts))
    machine = Machine([], True, top=host_tools.read_top(text), iostat=host_tools.read_iostat(text))
    found = []
    from_csv = functools.partial(query.read, [each.log for each in texts])
    fullest, *others = (functools.partial(form, text) for form in FORMS)
    for read_form in (fullest, from_csv, *others):
        readings = Readings()
        read_form(readings)
        if gpus := readings.finish():
            found.append((gpus, readings.notes))
    if found:
        machine.gpus, notes = max(found, key=lambda pair: len(pair[0][0].samples))
        return Recording(stacks, [], notes=notes + [ONE_FORM] * (len(found) > 1), machine=machine)
    if machine.top or machine.iostat:
        return Recording(stacks, [], machine=machine)
    reasons = (reason for pattern, reason in _OTHER_FORMS if re.search(pattern, text))
    raise InputError(next(reasons, UNKNOWN_KIND))
