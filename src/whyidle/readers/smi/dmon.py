"""nvidia-smi dmon, whose `sm` column is the utilisation."""

from whyidle.model.sensors import ClockEvent
from whyidle.readers.smi.readings import Readings, whole

COLUMNS = {"sm", "pwr", "fb", "pclk", "gtemp", "temp"}


def read(text: str, readings: Readings) -> None:
    names: list[str] = []
    for line in text.splitlines():
        # Markdown takes the header's # for a heading, and drops it.
        words = line[:1000].lstrip("> #`").lower().split()
        if "gpu" in words[:3] and len(COLUMNS.intersection(words)) >= 1 + ("sm" not in words):
            if all(word.isalnum() for word in words) and {"mem", "mclk", "bar1"} & set(words):
                names = [] if "pid" in words else words
            continue
        row = dict(zip(names, words, strict=False))
        if names and len(words) == len(names) and (index := whole(row["gpu"])) is not None:
            overheated = whole(row.get("tviol"))
            readings.add(
                readings.gpu(index),
                utilization_percent=whole(row.get("sm")),
                memory_mib=whole(row.get("fb")),
                power_w=whole(row.get("pwr")),
                clock_mhz=whole(row.get("pclk")),
                temperature_c=whole(row.get("gtemp") or row.get("temp")),
                clock_events=overheated and ClockEvent.SOFTWARE_THERMAL,
            )
