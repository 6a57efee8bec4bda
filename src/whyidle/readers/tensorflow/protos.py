"""Decodes the three protocol buffers, from descriptions of only the fields that are read."""

import functools
import re
from collections.abc import Iterator
from typing import Any

from whyidle.model.errors import InputError
from whyidle.model.timeline import Gpu
from whyidle.readers.tensorflow.events import Event, Line, Profile
from whyidle.readers.tensorflow.sessions import Node

# Each field's number and type. A * marks a repeated one; a map is a repeated pair.
MESSAGES = {
    "Space": {"planes": (1, "*Plane")},
    "Plane": {
        "name": (2, "bytes"),
        "lines": (3, "*Line"),
        "event_names": (4, "*NamePair"),
        "stat_names": (5, "*NamePair"),
        "stats": (6, "*Stat"),
    },
    "NamePair": {"key": (1, "int64"), "value": (2, "Name")},
    "Name": {"name": (2, "bytes")},
    "Line": {"name": (2, "bytes"), "start_ns": (3, "int64"), "events": (4, "*Event")},
    "Event": {
        "name": (1, "int64"),
        "offset_ps": (2, "int64"),
        "duration_ps": (3, "int64"),
        "stats": (4, "*Stat"),
    },
    "Stat": {
        "name": (1, "int64"),
        "unsigned": (3, "uint64"),
        "signed": (4, "int64"),
        "text": (5, "bytes"),
        "reference": (7, "uint64"),
    },
    "Trace": {"devices": (1, "*DevicePair"), "events": (4, "*TraceEvent")},
    "DevicePair": {"key": (1, "uint32"), "value": (2, "Device")},
    "Device": {"name": (1, "bytes"), "threads": (3, "*ThreadPair")},
    "ThreadPair": {"key": (1, "uint32"), "value": (2, "Thread")},
    "Thread": {"name": (1, "bytes")},
    "TraceEvent": {
        "device": (1, "uint32"),
        "thread": (2, "uint32"),
        "name": (3, "bytes"),
        "start_ps": (9, "uint64"),
        "duration_ps": (10, "uint64"),
        "args": (11, "*TextPair"),
    },
    "TextPair": {"key": (1, "bytes"), "value": (2, "bytes")},
    "StepStats": {"devices": (1, "*DeviceStats")},
    "DeviceStats": {"name": (1, "bytes"), "nodes": (2, "*NodeStats")},
    "NodeStats": {
        "name": (1, "bytes"),
        "start_us": (2, "int64"),
        "length_us": (5, "int64"),
        "label": (8, "bytes"),
    },
}
GPU_PLANE = re.compile(r"/device:GPU:(\d{1,4})\b")
# A space begins with a plane: its length, perhaps an id, and its name.
_XPLANE = re.compile(
    rb"\x0a[\x80-\xff]{0,5}[\x01-\x7f](\x08.{1,10}?)?\x12.(/\w+:|Task |Host )", re.S
)
_OPERATION = re.compile(r" = (\w+)\(")


@functools.cache
def _pool() -> Any:
    from google.protobuf import descriptor_pb2, descriptor_pool

    file = descriptor_pb2.FileDescriptorProto(name="profiles.proto", syntax="proto3")
    field = descriptor_pb2.FieldDescriptorProto
    for name, fields in MESSAGES.items():
        described = file.message_type.add(name=name)
        for field_name, (number, written) in fields.items():
            kind = written.lstrip("*")
            label = field.LABEL_REPEATED if written != kind else field.LABEL_OPTIONAL
            added = described.field.add(name=field_name, number=number, label=label)
            if kind in MESSAGES:
                added.type, added.type_name = field.TYPE_MESSAGE, f".{kind}"
            else:
                added.type = field.Type.Value(f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return pool


def _decode(name: str, content: bytes) -> Any:
    from google.protobuf import message, message_factory

    try:
        return message_factory.GetMessageClass(_pool().FindMessageTypeByName(name)).FromString(
            content
        )
    except message.DecodeError as error:
        raise InputError("is a cut or damaged profile. Copy it again.") from error


def _text(raw: bytes) -> str:
    return raw.decode(errors="replace")


def looks_like_xplane(content: bytes) -> bool:
    return _XPLANE.match(content) is not None


def read_xplane(content: bytes) -> Profile:
    profile = Profile([])
    for plane in _decode("Space", content).planes:
        stat_names = {each.key: _text(each.value.name) for each in plane.stat_names}
        gpu = GPU_PLANE.match(_text(plane.name))
        if gpu:
            profile.gpus.append(_gpu(int(gpu[1]), plane, stat_names))
        if gpu or plane.name in (b"/host:CPU", b"Host Threads", b"/host:CUPTI"):
            profile.lines += _lines(plane, int(gpu[1]) if gpu else None, stat_names)
    return profile


def _gpu(index: int, plane: Any, stat_names: dict[int, str]) -> Gpu:
    stats = {stat_names.get(each.name): each for each in plane.stats}

    def text(name: str) -> str | None:
        stat = stats.get(name)
        return (_text(stat.text) or stat_names.get(stat.reference)) if stat else None

    version = [stats.get(f"compute_cap_{part}") for part in ("major", "minor")]
    major, minor = (each.unsigned or each.signed if each else 0 for each in version)
    name = text("gpu_device_name") or text("device_type_string")
    is_amd = text("device_vendor") == "AMD"
    return Gpu(index, name or ("AMD GPU" if is_amd else None), (major, minor) if major else None)


def _lines(plane: Any, gpu: int | None, stat_names: dict[int, str]) -> Iterator[Line]:
    names = {each.key: _text(each.value.name) for each in plane.event_names}
    wanted = {key: name for key, name in stat_names.items() if name in _READ_STATS}
    for line in plane.lines:
        events = []
        for each in line.events:
            start_ps = line.start_ns * 1000 + each.offset_ps
            end_ps = start_ps + max(each.duration_ps, 0)
            event = Event(
                names.get(each.name, ""), (start_ps + 500) // 1000, (end_ps + 500) // 1000
            )
            for stat in each.stats:
                if (name := wanted.get(stat.name)) is not None:
                    note_stat(event, name, stat.unsigned or stat.signed)
            events.append(event)
        yield Line(_text(line.name), gpu, events)


_READ_STATS = ("correlation_id", "hlo_op", "device_ordinal", "step_num")


def note_stat(event: Event, name: str, value: int) -> None:
    if name == "correlation_id":
        event.correlation = value
    elif name == "step_num":
        event.is_step = True
    elif name == "device_ordinal":
        event.cpu = value if event.cpu is not None else None
    elif name == "hlo_op":
        event.cpu = event.cpu or 0


def read_trace_events(content: bytes) -> Profile:
    """TensorFlow 2.0 and 2.1."""
    trace, lines = _decode("Trace", content), {}
    for device in trace.devices:
        name = _text(device.value.name)
        gpu = GPU_PLANE.match(name)
        if "/job:" in name or (gpu and not re.search(r"/stream:\d", name)):
            continue
        for thread in device.value.threads:
            lines[device.key, thread.key] = (
                Line(f"Stream {name}", int(gpu[1])) if gpu else Line(_text(thread.value.name), None)
            )
    for each in trace.events:
        if (line := lines.get((each.device, each.thread))) is not None:
            name = next((arg.value for arg in each.args if arg.key == b"long name"), each.name)
            start_ns = each.start_ps // 1000
            line.events.append(Event(_text(name), start_ns, start_ns + each.duration_ps // 1000))
    return Profile(list(lines.values()))


def read_step_stats(content: bytes) -> list[Node]:
    nodes = []
    for device in _decode("StepStats", content).devices:
        for each in device.nodes:
            name, _, kind = _text(each.name).partition(":")
            labelled = _OPERATION.search(_text(each.label))
            times_ns = (1000 * each.start_us, 1000 * (each.start_us + each.length_us))
            nodes.append(
                Node(_text(device.name), name, labelled[1] if labelled else kind, *times_ns)
            )
    return nodes
