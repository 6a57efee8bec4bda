"""nvidia-smi -q -x. Each <gpu> element is parsed alone, so no entity is ever declared."""

import re
from xml.etree.ElementTree import Element, ParseError, XMLPullParser

from whyidle.model.errors import InputError
from whyidle.readers.smi.readings import Readings, clock_events, whole

DAMAGED = "The XML is cut or damaged. What came before the damage was read."


def read(text: str, readings: Readings) -> None:
    if "<!ENTITY" in text:
        raise InputError("declares XML entities, as nvidia-smi never does. Use nvidia-smi -q -x.")
    for block in re.split(r"(?=<gpu\s+id\s*=)", text)[1:]:
        content, end, _ = block.partition("</gpu>")
        parser: XMLPullParser[Element] = XMLPullParser(["start"])
        parser.feed(content + end)
        root, complete = None, bool(end)
        try:
            for event in parser.read_events():
                root = event[-1] if root is None else root
        except ParseError:
            complete = False
        if not complete and DAMAGED not in readings.notes:
            readings.notes.append(DAMAGED)
        if isinstance(root, Element):
            _add_gpu(root, readings)


def _add_gpu(root: Element, readings: Readings) -> None:
    def first(*paths: str) -> int | None:
        values = (whole(root.findtext(path)) for path in paths)
        return next((value for value in values if value is not None), None)

    def power(*names: str) -> int | None:
        groups = ("power_readings", "gpu_power_readings")
        return first(*(f"{group}/{name}" for group in groups for name in names))

    # nvidia-smi's index is the order here, not the minor number.
    gpu = readings.gpu(root.get("id", ""))
    gpu.name, gpu.uuid = root.findtext("product_name") or None, root.findtext("uuid") or None
    gpu.memory_total_mib = first("fb_memory_usage/total")
    gpu.power_limit_w = power("enforced_power_limit", "current_power_limit", "power_limit")
    gpu.max_clock_mhz = first("max_clocks/sm_clock")
    gpu.mig = root.findtext("mig_mode/current_mig") == "Enabled"
    reasons = [
        *root.iterfind("clocks_throttle_reasons/*"),
        *root.iterfind("clocks_event_reasons/*"),
    ]
    readings.add(
        gpu,
        utilization_percent=first("utilization/gpu_util"),
        memory_mib=first("fb_memory_usage/used"),
        power_w=power("power_draw", "average_power_draw", "instant_power_draw"),
        clock_mhz=first("clocks/sm_clock"),
        temperature_c=first("temperature/gpu_temp"),
        clock_events=clock_events({each.tag: each.text or "" for each in reasons}),
    )
    for process in root.iterfind("processes/process_info"):
        if (pid := whole(process.findtext("pid"))) is not None:
            kind, name = process.findtext("type") or "", process.findtext("process_name")
            readings.add_process(gpu, pid, kind, name, whole(process.findtext("used_memory")))
