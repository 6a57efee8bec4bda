"""What a block of `tune` or `run --auto` reports of a PyTorch job's loader."""

import contextlib
from typing import Any, Dict, NamedTuple

from ...core.steps import Steps
from ...core.trial import Trainer
from ...fixes.pytorch.batch_source import BatchSource
from ...plan import Block
from .loaders import Loaders


class _Queue(NamedTuple):
    id: int = 0  # It is new whenever the workers are.
    taken: int = 0
    owed: int = 0  # By the workers. A rise means that batches built earlier were used up.


class BlockHooks(Trainer):
    def __init__(self, loaders: Loaders, source: BatchSource, steps: Steps) -> None:
        self._loaders, self._source, self._steps = loaders, source, steps
        self._passes = 1
        self._queue_at_start = _Queue()

    def begin_block(self, block: Block) -> None:
        self._source.begin_block(block)

    def begin_timed_steps(self) -> None:
        self._passes = self._steps.passes
        self._queue_at_start = self._queue()

    def block_facts(self) -> Dict[str, Any]:
        known, before, now = self._loaders.training, self._queue_at_start, self._queue()
        is_one_epoch = now.id == before.id and now.taken > before.taken
        facts: Dict[str, Any] = {
            "drained_batches": now.owed - before.owed if is_one_epoch else 0,
            "batches_per_step": self._passes,
            **self._source.block_facts(),
        }
        if known and known.options:
            batches = known.options.epoch_batches or known.epoch_batches or None
            facts["loader"] = {**known.options._asdict(), "epoch_batches": batches}
            if known.workers and not known.persistent:
                facts["restart_ns"] = self._source.restart_ns() or self._loaders.restart_ns
        return facts

    def _queue(self) -> _Queue:
        known = self._loaders.training
        with contextlib.suppress(AttributeError, NotImplementedError):
            if known is not None:
                iterator = known.iterator()
                owed = iterator._tasks_outstanding - iterator._data_queue.qsize()
                return _Queue(id(iterator._data_queue), known.position, owed)
        return _Queue()
