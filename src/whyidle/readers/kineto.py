"""Reads PyTorch profiler (Kineto) traces."""

import re
from decimal import Decimal
from operator import attrgetter

import msgspec
import numpy as np

from whyidle.model.columns import Ints
from whyidle.model.errors import InputError
from whyidle.model.recording import Recording
from whyidle.model.stacks import Stacks
from whyidle.model.timeline import Gpu
from whyidle.readers import json_pieces
from whyidle.readers.event_table import EventTable, Numbering, Rows
from whyidle.readers.kineto_schema import NO_ARGS, Distributed, Event, Trace
from whyidle.readers.source import Source

# Past this many microseconds a float no longer holds nanoseconds.
EXACT_FLOAT_US = 2**43
LATEST_US = 4e15
FUNCTION_LINES = "This trace gives the line where each function begins, not the line that ran."
_FRACTIONAL_TIME = re.compile(rb'"ts": ?\d{13,}\.0*[1-9]')


class _ExactEvent(msgspec.Struct, gc=False):
    ph: str = ""
    ts: Decimal = Decimal(0)


class _ExactTrace(msgspec.Struct):
    traceEvents: list[_ExactEvent]


def read(source: Source, stacks: Stacks) -> Recording:
    numbering, parts, facts, out_of_memory = Numbering(), [], Trace([]), 0
    chunks = json_pieces.as_utf8(source.chunks(), source.head)
    for decoded, text in json_pieces.pieces(chunks, Trace | list[Event]):
        trace = decoded if isinstance(decoded, Trace) else Trace(decoded)
        parts.append(
            _rows([event for event in trace.traceEvents if event.ph == "X"], text, numbering)
        )
        out_of_memory += list(map(attrgetter("name"), trace.traceEvents)).count("[OutOfMemory]")
        for name in Trace.__struct_fields__[1:]:
            setattr(facts, name, getattr(trace, name) or getattr(facts, name))
    rows = Rows.joined(parts)
    if 0 < facts.baseTimeNanoseconds < 2**62:
        rows.start_ns += facts.baseTimeNanoseconds
        rows.end_ns += facts.baseTimeNanoseconds
    table = EventTable(rows, numbering, max(facts.baseTimeNanoseconds, 0) % 2**62)
    if table.is_empty:
        raise InputError(
            "holds no PyTorch operators, runtime calls or kernels. Give a trace that "
            "torch.profiler wrote while the job was training."
        )
    gpus = [
        Gpu(each.id, each.name, (major, each.computeMinor or each.minor) if major else None)
        for each in facts.deviceProperties or facts.computeProperties
        for major in [each.computeMajor or each.major]
    ]
    group = facts.distributedInfo or Distributed()
    processes = table.processes(group.rank, gpus, stacks)
    for process in processes:
        assert process.timeline is not None
        process.world_size = group.world_size
        process.timeline.out_of_memory_events = out_of_memory
    return Recording(stacks, processes, notes=[FUNCTION_LINES] * bool(table.is_call.any()))


def _rows(events: list[Event], text: bytes, numbering: Numbering) -> Rows:
    """Each column takes one pass, all of it in compiled code."""
    args = [event.args or NO_ARGS for event in events]

    def numbers(name: str) -> Ints:
        return np.fromiter(map(attrgetter(name), args), np.int64, len(args))

    return Rows(
        *_times_ns(events, text),
        label=numbering.labels.number(map(attrgetter("cat", "name"), events)),
        thread=numbering.threads.number(map(attrgetter("pid", "tid"), events)),
        place=numbering.places.number(map(attrgetter("device", "rank", "call_stack"), args)),
        dims=numbering.dims.number(map(bytes, map(attrgetter("dims"), args))),
        correlation=np.array(
            [-1 if each.correlation is None else each.correlation for each in args], np.int64
        ),
        sequence=numbers("sequence"),
    )


def _times_ns(events: list[Event], text: bytes) -> tuple[Ints, Ints]:
    start_us = np.fromiter(map(attrgetter("ts"), events), np.float64, len(events))
    length_us = np.fromiter(map(attrgetter("dur"), events), np.float64, len(events))
    if not (np.abs(start_us) + np.abs(length_us) < LATEST_US).all():
        raise InputError("has times that are not microseconds, so PyTorch did not write it.")
    whole_us = np.floor(start_us)
    if (start_us > EXACT_FLOAT_US).any() and _FRACTIONAL_TIME.search(text):
        exact = json_pieces.decode(text, _ExactTrace | list[_ExactEvent])
        rows = exact.traceEvents if isinstance(exact, _ExactTrace) else exact
        start_ns = np.array([int(row.ts * 1000) for row in rows if row.ph == "X"], dtype=np.int64)
    else:
        fraction_ns = np.rint((start_us - whole_us) * 1000).astype(np.int64)
        start_ns = whole_us.astype(np.int64) * 1000 + fraction_ns
    return start_ns, start_ns + np.rint(np.maximum(length_us, 0) * 1000).astype(np.int64)
