"""nvidia-smi's default table. Only the words count, since pasting mangles spaces and borders."""

import re

from whyidle.model.sensors import GpuSensors
from whyidle.readers.smi.readings import Readings, whole

LONGEST_ROW = 400

_UNREAD = r"N/A|ERR!|Not Supported|Unknown Error|Insufficient Permissions|GPU is lost"
_NAME_ROW = re.compile(
    r"(?<![\w.:/])(\d{1,3}) ([A-Za-z].{0,60}?)(?: (?:On|Off|WDDM\*?|TCC|MCDM|N/A|ERR!))? "
    r"(?:[0-9A-Fa-f]{4,8}:[0-9A-Fa-f]{2}:[0-9A-Fa-f]{2}\.\d|N/A N/A N/A)"
)
_FIGURES_ROW = re.compile(
    rf"(?:(?P<heat>\d+)C|N/A|ERR!) (?:P\d+|N/A|ERR!) "
    rf"(?P<power>\d+W|{_UNREAD}) ?/ ?(?P<limit>\d+W|{_UNREAD})"
    rf"(?: (?:(?P<used>\d+) ?Mi?B ?/ ?(?P<total>\d+) ?Mi?B|{_UNREAD})(?: (?P<busy>\d+) ?%)?)?"
)
_PROCESS_ROW = re.compile(
    r"^\W*(\d{1,3}) (?:(?:N/A|\d+) (?:N/A|\d+) )?(\d{1,10}) (C\+G|M\+C|C|G|M) "
    r"(.+?)(?: (\d+) ?MiB| N/A| Not Supported)?\W*$"
)
# Rows that a paste ran together still show where one ended and the next began.
_ROW_BREAK = re.compile(r"[\r\n]+|\|[ \t]+(?=\|)|[-=]{8,}[+|]")


def read(text: str, readings: Readings) -> None:
    named: GpuSensors | None = None
    latest: GpuSensors | None = None
    seen: dict[int, GpuSensors] = {}
    for raw in _ROW_BREAK.split(text):
        row = " ".join(raw[-LONGEST_ROW:].replace("|", " ").replace("\\", "/").split())
        if "NVIDIA-SMI" in row:
            latest = None
        if "bus id" not in row and (match := _NAME_ROW.search(row)):  # TensorFlow logs one too.
            named = seen[int(match[1])] = readings.gpu(int(match[1]))
            named.name = match[2]
        if match := _FIGURES_ROW.search(row):
            # With its first row cut off, a GPU is the one after the last.
            latest, named = named or readings.gpu(latest.index + 1 if latest else 0), None
            seen[latest.index] = latest
            _add_figures(match, latest, readings)
        elif latest and row.strip("> +±") == "Enabled":
            latest.mig = True
        elif "No running processes found" in row:
            for gpu in seen.values():
                gpu.processes = gpu.processes or []
        elif (match := _PROCESS_ROW.match(row)) and (seen or raw.lstrip("> ").startswith("|")):
            gpu = readings.gpu(int(match[1]))
            readings.add_process(gpu, int(match[2]), match[3], match[4], whole(match[5]))


def _add_figures(match: re.Match[str], gpu: GpuSensors, readings: Readings) -> None:
    gpu.memory_total_mib = whole(match["total"]) or gpu.memory_total_mib
    gpu.power_limit_w = whole(match["limit"])
    readings.add(
        gpu,
        utilization_percent=whole(match["busy"]),
        memory_mib=whole(match["used"]),
        power_w=whole(match["power"]),
        temperature_c=whole(match["heat"]),
    )
