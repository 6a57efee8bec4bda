"""The one-line-a-GPU summaries of gpustat and rocm-smi."""

import re

from whyidle.readers.smi.readings import Readings, whole

LONGEST_ROW = 1000
_COLOUR = re.compile(r"\x1b(\[[\d;]*[mK]|\(B)")
_GPUSTAT = re.compile(
    r"\[ ?(?P<index>\d{1,3})\] (?P<name>[^|]{1,80}?) ?\| ?(?P<heat>\d+|\?+) ?\S{0,2}C,"
    r"(?P<figures>[^|]{1,200})\| ?(?P<used>\d+|\?+) ?/ ?(?P<total>\d+|\?+) ?Mi?B"
)
_ROCM_ROW = re.compile(r"\W*(\d{1,3}) .*(?:%|N/A|Unsupported)\W*")


def read_gpustat(text: str, readings: Readings) -> None:
    for row in _rows(text):
        if match := _GPUSTAT.search(row):
            gpu, figures = readings.gpu(int(match["index"])), match["figures"].partition("(")
            gpu.name, gpu.memory_total_mib = match["name"], whole(match["total"])
            # With --show-fan, the fan's share comes first.
            busy = re.findall(r"(\d+|\?+) ?%", figures[0])[-1:]
            power = re.search(r"(\d+) ?(?:/ ?(\d+) ?)?W", match["figures"])
            gpu.power_limit_w = whole(power and power[2])
            readings.add(
                gpu,
                utilization_percent=whole("".join(busy)),
                memory_mib=whole(match["used"]),
                power_w=whole(power and power[1]),
                temperature_c=whole(match["heat"]),
            )


def read_rocm_smi(text: str, readings: Readings) -> None:
    """Some columns hold spaces, so the values are told by their units and their ends."""
    has_header = False
    for row in _rows(text):
        words = row.split()
        if "GPU%" in words and "PwrCap" in words:
            has_header = True
        elif has_header and len(words) > 5 and (match := _ROCM_ROW.fullmatch(row)):
            gpu, heat = readings.gpu(int(match[1])), re.search(r"([\d.]+)\S?[cC]\b", row)
            *power, limit, _memory, busy = row.strip("> `|").split()
            gpu.power_limit_w = whole(limit) or None
            readings.add(
                gpu,
                utilization_percent=whole(busy),
                power_w=whole(next((each for each in power if each.endswith("W")), None)),
                temperature_c=whole(heat and heat[1]),
            )


def _rows(text: str) -> list[str]:
    return [" ".join(_COLOUR.sub("", row[:LONGEST_ROW]).split()) for row in text.splitlines()]
