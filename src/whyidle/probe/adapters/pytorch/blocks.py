"""What a block of `tune` or `run --auto` reports of a PyTorch job's loader."""

import contextlib
from typing import Any, Dict, NamedTuple

from ...core.runtime import Trainer


class _Queue(NamedTuple):
    workers: int = 0  # The id of their list, which is new whenever they are.
    taken: int = 0
    owed: int = 0  # By the workers. A rise means that batches built earlier were used up.


class BlockHooks(Trainer):
    def __init__(self, loop: Any, runtime: Any) -> None:
        self._watch = loop.watch
        self._runtime = runtime
        self._passes = 1
        self._queue_at_start = _Queue()

    def begin_timed_steps(self) -> None:
        self._passes = self._watch.last_step.backward_passes
        self._queue_at_start = self._queue()

    def block_facts(self) -> Dict[str, Any]:
        loaders, before, now = self._runtime.loaders, self._queue_at_start, self._queue()
        is_one_epoch = now.workers == before.workers and now.taken > before.taken
        facts: Dict[str, Any] = {
            "drained_batches": now.owed - before.owed if is_one_epoch else 0,
            "batches_per_step": max(self._passes, 1),
        }
        options = loaders.training_options()
        if options:
            seen = loaders.training.epoch_batches or None
            facts["loader"] = {**options._asdict(), "epoch_batches": options.epoch_batches or seen}
        if options and options.workers and not options.persistent:
            facts["restart_ns"] = self._runtime.job_loaders.restart_ns or loaders.restart_ns
        return facts

    def _queue(self) -> _Queue:
        iterator = getattr(self._runtime.stand_in, "iterator", None)
        iterator = self._runtime.loaders.training_iterator() if iterator is None else iterator
        with contextlib.suppress(AttributeError, NotImplementedError):
            late = iterator._tasks_outstanding - iterator._data_queue.qsize()
            return _Queue(id(iterator._workers), iterator._rcvd_idx, late)
        return _Queue()
