"""What every use of CUDA graphs here shares: when to record one, and whether to believe it."""

import contextlib
import math
import threading
import warnings
from typing import Any, Callable, Dict, Iterator, List, Optional, Sequence

import torch

from .nested import map_tensors

EAGER_CALLS_FIRST = 2
MOST_GRAPHS = 64
MOST_SHAPES = 4096
# A graph may differ from an eager run by this many times what two eager runs do, and by this share.
NOISE_MARGIN = 4
ROUNDING_SHARE = 0.02
NO_GPU = "it is not on a CUDA device"

_side_streams: Dict[Any, Any] = {}


def shape_of(value: Any) -> str:
    """Describe all that a graph holds fixed: the form, the shapes, and whatever is not a tensor."""
    return repr(map_tensors(_Described, value))


class _Described:
    def __init__(self, tensor: Any) -> None:
        self._facts = (tuple(tensor.shape), tensor.dtype, tensor.device, tensor.requires_grad)

    def __repr__(self) -> str:
        return "%s%s" % (str(self._facts[1])[6:], self._facts[:1] + self._facts[2:])


class Graphs:
    """One graph for each shape that recurs, or the reason why it has none."""

    def __init__(self, on_fallback: Callable[[str], None]) -> None:
        self.recorded: Dict[str, Any] = {}
        self.fallbacks: Dict[str, str] = {}
        self._calls: Dict[str, int] = {}
        self._on_fallback = on_fallback

    def wants_one(self, shape: str) -> bool:
        """Count a call that has no graph. Return whether the libraries are warm enough for one."""
        if shape in self.fallbacks:
            return False
        if len(self.recorded) >= MOST_GRAPHS or len(self._calls) >= MOST_SHAPES:
            self.give_up("other shapes", "there are too many shapes; pad to a multiple")
            return False
        self._calls[shape] = self._calls.get(shape, 0) + 1
        return self._calls[shape] > EAGER_CALLS_FIRST

    def give_up(self, shape: str, reason: str) -> None:
        is_new = reason not in self.fallbacks.values()
        self.recorded.pop(shape, None)
        self.fallbacks[shape] = reason
        if is_new:
            self._on_fallback(reason)


@contextlib.contextmanager
def capturing(graph: Any, device: Any, pool: Any = None) -> Iterator[None]:
    """Capture a graph on this device, and go back to the job's stream even if that fails."""
    with torch.cuda.device(device):
        stream = torch.cuda.current_stream()
        if device not in _side_streams:
            _side_streams[device] = torch.cuda.Stream()  # type: ignore[no-untyped-call]
        try:
            # Other threads, such as a loader's, may go on using CUDA.
            with torch.cuda.graph(graph, pool, _side_streams[device], "thread_local"):
                yield
        finally:
            torch.cuda.set_stream(stream)


@contextlib.contextmanager
def random_state_kept(device: Any) -> Iterator[None]:
    """Put the generators back afterwards: a GPU's by its offset, or cuDNN would free its state."""
    with torch.random.fork_rng([]), contextlib.ExitStack() as restore:
        if device.type == "cuda":
            generator = torch.cuda.default_generators[device.index]
            restore.callback(generator.set_offset, generator.get_offset())
        yield


@contextlib.contextmanager
def buffers_kept(module: Any) -> Iterator[None]:
    """Put a module's buffers back afterwards, so that a repeated call updates no statistics."""
    buffers = [(each, each.clone()) for each in module.buffers()]
    try:
        yield
    finally:
        for buffer, saved in buffers:
            buffer.data.copy_(saved)


def recurrent_dropout_in(module: Any) -> Optional[str]:
    """Return why a model with cuDNN's recurrent dropout cannot be recorded, if it has any."""
    for part in module.modules() if torch.backends.cudnn.enabled else ():
        if isinstance(part, torch.nn.RNNBase) and part.dropout:
            return "cuDNN keeps its recurrent dropout in memory that a graph cannot rely on"
    return None


def waits_for_device(action: Callable[[], Any]) -> Optional[str]:
    """Run an action, and say where it waits for the GPU. A capture of it would then fail."""
    thread, waits = threading.get_ident(), []
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.simplefilter("always")

        def note(message: Any, _kind: Any, file: str, line: int, *_rest: Any) -> None:
            if threading.get_ident() == thread and "called a synchronizing" in str(message):
                waits.append("%s:%d" % (file, line))

        warnings.showwarning = note  # type: ignore[assignment]
        torch.cuda.set_sync_debug_mode("warn")
        try:
            action()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    return "it makes the host wait for the GPU, at " + waits[0] if waits else None


def agrees(replayed: Sequence[Any], eager: Sequence[Any], again: Sequence[Any]) -> bool:
    """Whether a replay is as near to an eager run as a second eager run is, with some margin."""

    def size(tensors: List[Any]) -> float:
        return math.sqrt(sum(each.double().square().sum() for each in tensors))

    def distance(others: Sequence[Any]) -> float:
        return size([one.double() - other.double() for one, other in zip(eager, others)])

    if [each.shape for each in replayed] != [each.shape for each in eager]:
        return False
    return distance(replayed) <= NOISE_MARGIN * distance(again) + ROUNDING_SHARE * size(list(eager))
