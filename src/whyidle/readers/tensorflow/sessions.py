"""TensorFlow 1's traces of session runs, which list operations by device."""

import bisect
import re
from collections import defaultdict
from typing import NamedTuple

from whyidle.model.timeline import Gpu
from whyidle.readers.tensorflow.events import Event, Line, Profile

_DEVICE = re.compile(r"/(?:device:)?(cpu|gpu):(\d{1,4})(/stream:\w+|/memcpy)?", re.IGNORECASE)
# They last from when they are asked for until their value comes.
_WAITS = ("_Recv", "_HostRecv", "RecvTensor")


class Node(NamedTuple):
    device: str
    name: str
    kind: str
    start_ns: int
    end_ns: int


def profile_of(nodes: list[Node]) -> Profile:
    by_device: dict[str, list[Node]] = defaultdict(list)
    for node in sorted(nodes, key=lambda node: node.start_ns):
        if node.kind not in _WAITS:
            by_device[node.device].append(node)
    places = {name: match for name in by_device if (match := _DEVICE.search(name))}
    on_host = [name for name, place in places.items() if not place[3] and "/host:" not in name]
    profile = Profile([_runs([node for name in on_host for node in by_device[name]])])
    launches: dict[tuple[int, str], list[Event]] = defaultdict(list)
    for name in on_host:
        is_gpu, index = places[name][1].lower() == "gpu", int(places[name][2])
        events = [Event(f"{n.name}:{n.kind}", n.start_ns, n.end_ns) for n in by_device[name]]
        for node, event in zip(by_device[name], events, strict=True):
            if is_gpu:
                event.correlation = f"{index}:{node.name}:{node.start_ns}"
                launches[index, node.name].append(event)
            else:
                event.cpu = index
        profile.lines.append(Line(name, None, events, is_thread=False))
        profile.gpus += [Gpu(index)] * is_gpu
    numbered = {place[2] for place in places.values() if (place[3] or "")[-1:].isdigit()}
    for name, place in places.items():
        # `stream:all` and `memcpy` repeat the numbered streams.
        if place[3] and (place[3][-1].isdigit() or place[2] not in numbered):
            events = [_on_gpu(node, launches[int(place[2]), node.name]) for node in by_device[name]]
            profile.lines.append(Line(f"Stream {name}", int(place[2]), events))
    return profile


def _on_gpu(node: Node, launches: list[Event]) -> Event:
    """No launch is recorded, but the operation of the same name made it."""
    latest = bisect.bisect(launches, node.start_ns, key=lambda each: each.start_ns) - 1
    correlation = launches[latest].correlation if latest >= 0 else None
    return Event(node.kind, node.start_ns, node.end_ns, correlation)


def _runs(nodes: list[Node]) -> Line:
    """Each run begins with one `_SOURCE` on each device."""
    runs: list[Event] = []
    begun: set[str] = set()
    for node in sorted(nodes, key=lambda node: node.start_ns):
        if not runs or (node.name == "_SOURCE" and node.device in begun):
            runs.append(Event("SessionRun", node.start_ns, node.end_ns))
            begun.clear()
        if node.name == "_SOURCE":
            begun.add(node.device)
        runs[-1].end_ns = max(runs[-1].end_ns, node.end_ns)
    steps = [Event("run", each.start_ns, each.end_ns, is_step=True) for each in runs]
    return Line("python", None, runs + steps)
