"""Reads py-spy's speedscope output, and picks out the threads that train and that build batches."""

import functools
import linecache
import os
import re
from collections import Counter
from dataclasses import dataclass

import msgspec
import numpy as np

from whyidle.model.columns import ABSENT
from whyidle.model.recording import Attached, Samples, Standstill
from whyidle.model.secrets import quoted_line
from whyidle.model.stacks import Frame, Origin, Stacks
from whyidle.readers.loops import batchable_loops

_FRAMEWORKS = re.compile(r"-packages/(torch|numpy|tensorflow\w*|keras|tf_keras|jax|jaxlib)/")
_STANDARD = re.compile(r"^<|/lib(64)?/python[\d.]+t?/|torchinductor_")
_TRAINS = re.compile(
    r"backward|train_step|training_step|train_on_batch|train_function|quick_execute"
)
_UPDATES = re.compile(r"\.backward\(|\b\w*opt\w*\.step\(")
LEAST_SHARE_OF_UPDATES = 0.15
_THREAD = re.compile(r"Process (\d+) ")


class _Frame(msgspec.Struct):
    name: str
    file: str | None = None
    line: int | None = None


class _Shared(msgspec.Struct):
    frames: list[_Frame]


class _Profile(msgspec.Struct):
    name: str
    samples: list[list[int]]


class _File(msgspec.Struct):
    shared: _Shared
    profiles: list[_Profile]


@dataclass
class _Thread:
    pid: int
    stacks: list[int]
    training: set[int]  # Those of its stacks that show the weights being trained.
    is_worker: bool


def read(
    content: bytes, folder: str, sampled_ns: tuple[int, int], stacks: Stacks
) -> tuple[list[Attached], list[Standstill]]:
    """One for each process that trains; and every process's stacks, if none of them moves."""
    try:
        decoded = msgspec.json.decode(content, type=_File)
    except msgspec.DecodeError:
        return [], []
    frames = [_frame(each, folder) for each in decoded.shared.frames]
    threads = [_thread(each, frames, stacks) for each in decoded.profiles if each.samples]
    others = [each for each in threads if not each.is_worker]
    by_process: dict[int, _Thread] = {}
    # Autograd's own thread shows `backward` too, and none of the job's lines.
    for each in sorted(others, key=lambda each: _variety(each, stacks)):
        if each.training:
            by_process[each.pid] = each
    trainers = [by_process[pid] for pid in sorted(by_process)]
    if others and not trainers:
        trainers = [max(others, key=lambda each: _variety(each, stacks))]
    building = [
        stack
        for thread in threads
        for stack in thread.stacks
        if thread.is_worker and _is_building(stack, stacks)
    ]
    workers = len({each.pid for each in threads if each.is_worker})
    attached = [
        Attached(
            each.pid,
            *sampled_ns,
            samples=np.array(each.stacks, dtype=np.int64),
            worker_samples=np.array(building, dtype=np.int64),
            workers=workers,
            training_stacks=sorted(each.training),
            loops=_loops(each, stacks),
        )
        for each in trainers
    ]
    return attached, _standstills(threads, sampled_ns, stacks)


def _standstills(
    threads: list[_Thread], sampled_ns: tuple[int, int], stacks: Stacks
) -> list[Standstill]:
    def depth(thread: _Thread) -> tuple[bool, bool, bool, int]:
        frames = stacks.walk(thread.stacks[-1])
        origins = [each.origin for each in frames]
        return thread.is_worker, "user" in origins, "framework" in origins, len(frames)

    by_process = {each.pid: each for each in sorted(threads, key=depth)}.values()
    # Launchers and trackers run none of the job's own lines.
    own = [each for each in by_process if depth(each)[1] and not each.is_worker]
    own = [each for each in own if not any(map(_joins_ranks, stacks.walk(each.stacks[-1])))]
    if not own or any(len(set(map(stacks.site, each.stacks))) > 1 for each in own):
        return []
    found = []
    for each in sorted(own + [n for n in by_process if n.is_worker], key=lambda n: n.pid):
        at_ns = np.linspace(*sampled_ns, len(each.stacks)).astype(int).tolist()
        weight_ns = (sampled_ns[1] - sampled_ns[0]) // len(at_ns)
        rows = [
            (at, weight_ns, ABSENT, 0, stack, each.is_worker and _is_building(stack, stacks), 0)
            for at, stack in zip(at_ns, each.stacks, strict=True)
        ]
        found.append(
            Standstill(each.pid, Samples.from_rows(rows), None, 0 if each.is_worker else None)
        )
    return found


def _joins_ranks(frame: Frame) -> bool:
    return frame.file.endswith("multiprocessing/spawn.py") and frame.function == "join"


def _is_building(stack: int, stacks: Stacks) -> bool:
    return any(frame.function == "fetch" for frame in stacks.walk(stack))


def _frame(frame: _Frame, folder: str) -> Frame | None:
    if not frame.file or not frame.line or frame.line < 0:
        return None  # The name of a process, or a frame that was read while it changed.
    origin: Origin = "user"
    if _FRAMEWORKS.search(frame.file):
        origin = "framework"
    elif "-packages/" in frame.file:
        origin = "library"
    elif _STANDARD.search(frame.file) and frame.file not in ("<string>", "<stdin>"):
        origin = "standard"
    path = frame.file if frame.file.startswith("<") else os.path.join(folder, frame.file)
    readable = origin != "standard" and os.path.isfile(path)
    code = linecache.getline(path, frame.line) if readable else ""
    function = frame.name.rpartition(".")[2]
    return Frame(os.path.normpath(path), frame.line, function, origin, quoted_line(code))


def _thread(profile: _Profile, frames: list[Frame | None], stacks: Stacks) -> _Thread:
    numbers = {
        sample: stacks.add([frame for each in sample if (frame := frames[each])])
        for sample in set(map(tuple, profile.samples))
    }
    walks = {stack: stacks.walk(stack) for stack in numbers.values()}
    training = {
        stack
        for stack, walk in walks.items()
        if any(_TRAINS.search(each.function) or _UPDATES.search(each.code or "") for each in walk)
    }
    match = _THREAD.match(profile.name)
    return _Thread(
        int(match[1]) if match else 0,
        [numbers[tuple(sample)] for sample in profile.samples],
        training,
        any(each.function == "_worker_loop" for walk in walks.values() for each in walk),
    )


def _variety(thread: _Thread, stacks: Stacks) -> tuple[int, int]:
    sites = {stacks.site(stack) for stack in set(thread.stacks)} - {-1}
    return len(sites), len(set(thread.stacks))


def _loops(thread: _Thread, stacks: Stacks) -> dict[int, int]:
    """For each stack inside a loop that could be batched, a number for the outermost such loop."""
    nodes = {node for stack in set(thread.stacks) for node in stacks.nodes(stack)}
    updating = [
        (count, {(each.file, each.line) for each in walk})
        for stack, count in Counter(thread.stacks).items()
        if stack in thread.training and (walk := stacks.walk(stack))
        if any(each.function == "backward" or _UPDATES.search(each.code or "") for each in walk)
    ]

    @functools.cache
    def trains(file: str, lines: range) -> bool:
        """One stack proves nothing: read from a running job, it may join two moments."""
        inside = (n for n, at in updating if any(f == file and line in lines for f, line in at))
        return sum(inside) > LEAST_SHARE_OF_UPDATES * sum(n for n, _ in updating)

    numbers: dict[tuple[str, int], int] = {}
    found: dict[int, int] = {}
    for node in sorted(nodes):
        frame, parent = stacks.leaf(node), stacks.node_parent[node]
        if parent in found:
            found[node] = found[parent]
        elif frame.is_worth_naming and frame.code:
            for lines in batchable_loops(frame.file):
                if frame.line in lines and not trains(frame.file, lines):
                    found[node] = numbers.setdefault((frame.file, lines.start), len(numbers))
                    break
    return found
