"""Moves the next batches to the device while the current one trains."""

import contextlib
import queue
import threading
from collections.abc import Iterable, Iterator
from typing import Any, Generic, TypeVar

import torch

from whyidle.feed import checks
from whyidle.probe.fixes.pytorch.nested import map_tensors, tensors_in

T = TypeVar("T")
# A source that blocks for longer is left to end by itself.
SHUTDOWN_PATIENCE_S = 5.0
_END = object()


class Prefetch(Generic[T]):
    """Iterates over `batches` on a thread, `depth` ahead, and copies their tensors to `device`.

    To a GPU they go through pinned memory on a side stream. Batches may nest tuples, lists,
    mappings and dataclasses. An error is raised where its batch would have come, and leaving the
    loop stops the thread. The default device is the current GPU, or else the CPU.
    """

    def __init__(
        self, batches: Iterable[T], device: torch.device | str | int | None = None, depth: int = 2
    ) -> None:
        self.batches = batches
        default = "cuda" if torch.cuda.is_available() else "cpu"
        self.device = torch.device(default if device is None else device)
        self.depth = checks.whole("depth", depth, 1)

    def __len__(self) -> int:
        return len(self.batches)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[T]:
        stream = torch.cuda.Stream(self.device) if self.device.type == "cuda" else None  # type: ignore[no-untyped-call]
        ready: queue.SimpleQueue[tuple[Any, Any]] = queue.SimpleQueue()
        room, stop = threading.Semaphore(self.depth), threading.Event()
        # On this thread, so that a loader draws its seed and forks its workers as it always did.
        source = iter(self.batches)
        thread = threading.Thread(
            target=self._fill,
            args=(source, stream, ready, room, stop),
            name="prefetch",
            daemon=True,
        )
        del source
        thread.start()
        try:
            while True:
                batch, outcome = ready.get()
                if batch is _END:
                    if outcome is not None:
                        raise outcome
                    return
                room.release()
                if stream is not None:
                    _hand_over(batch, outcome, torch.cuda.current_stream(stream.device))
                yield batch
        finally:
            stop.set()
            room.release()
            thread.join(SHUTDOWN_PATIENCE_S)

    def _fill(
        self,
        source: Iterator[T],
        stream: Any,
        ready: "queue.SimpleQueue[tuple[Any, Any]]",
        room: threading.Semaphore,
        stop: threading.Event,
    ) -> None:
        try:
            with torch.cuda.stream(stream) if stream is not None else contextlib.nullcontext():
                while room.acquire() and not stop.is_set():
                    batch = next(source, _END)
                    if batch is _END:
                        break
                    moved = map_tensors(self._move, batch)
                    ready.put((moved, stream and stream.record_event()))
            ready.put((_END, None))
        except BaseException as error:
            ready.put((_END, error))

    def _move(self, tensor: torch.Tensor) -> torch.Tensor:
        to_gpu = self.device.type == "cuda"
        if to_gpu and tensor.device.type == "cpu" and tensor.layout == torch.strided:
            tensor = tensor.pin_memory()
        return tensor.to(self.device, non_blocking=to_gpu)


def _hand_over(batch: Any, copied: Any, stream: Any) -> None:
    stream.wait_event(copied)
    for tensor in tensors_in(batch):
        if tensor.is_cuda and tensor.layout == torch.strided:
            tensor.record_stream(stream)  # Or the side stream could reuse its memory too soon.
