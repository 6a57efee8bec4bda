"""Runs the blocks of steps that `tune` orders, one after another, and waits between them.

Every rank gets the same orders, and ends each at the same call of the training step.
"""

import json
import os
import resource
import time
from typing import Any, Dict, List, Optional, Tuple

from . import records
from .clock import now_ns
from .ranks import first_answer, place_in_job
from .runtime import Trainer
from .training_log import TrainingLog

ORDER_POLL_S = 0.002
# Early, while there is much to learn, and once each optimizer has its state.
SNAPSHOT_CALL = 2

Block = Dict[str, Any]  # The fields of the model's type of that name.
Totals = Dict[str, int]


class Trial:
    def __init__(self, loop: Any, first: Block) -> None:
        self.log = TrainingLog()
        self.facts: Dict[str, Any] = {}  # An adapter adds what it knows, such as the loader.
        self.trainer = Trainer()  # An adapter puts its own here.
        self.number = 0
        self._loop = loop
        loop.watch.announces_pauses = True
        self._spent: Totals = {}  # Up to the end of the latest step.
        self._take(first, calls=0)

    def _take(self, block: Block, calls: int) -> None:
        loop, watch = self._loop, self._loop.watch
        self.block, self.log.is_kept = block, block["checks"]
        self._timed_from = calls + block["settle_calls"]
        self._until = self._timed_from + block["timed_calls"]
        self._at_order = self._totals(calls)
        self._at_start: Optional[Totals] = None
        self._counts: List[Tuple[int, int, int, int]] = []
        watch.samples_stacks = block["diagnosis"] is not None
        loop.window.allow(block["diagnosis"] == "profiled")

    @property
    def is_settling(self) -> bool:
        return self._at_start is None

    def calls_to_leave_alone(self) -> int:
        """How many of the next ones may take the fast path."""
        if self.block["counts"] or self.is_settling:
            return 0
        return int(self._until - self._loop.training_calls - 1)

    def _totals(self, calls: int) -> Totals:
        watch = self._loop.watch
        return dict(self._spent, calls=calls, steps=watch.steps, input_ns=watch.all_input_ns)

    def after_call(self, steps: int) -> None:
        loop, step = self._loop, self._loop.watch.last_step
        self.log.end_call(steps, step, is_first=loop.training_calls == 1)
        self._spent = dict(loop.watch.spent)
        if step.counted:
            self._counts.append((steps, step.samples, step.tokens, step.positions))
        self.trainer.after_call()
        if self.is_settling:
            if loop.training_calls >= self._timed_from:
                self._begin_timing()
        elif loop.training_calls >= self._until:
            if self._goes_on():
                self._until += self.block["timed_calls"]
            else:
                self._report(loop.runtime.time_since_ns(self._mark), ended=False)
                self._take_next_order()

    def _begin_timing(self) -> None:
        if self.block["replay"]:
            self.log.clear()
        if self.block["counts"]:
            del self._counts[:]
        self._at_start = self._totals(self._loop.training_calls)
        self._at_order = self._at_order if self.number else self._at_start
        self.trainer.begin_timed_steps()
        self._mark, self._start_ns = self._loop.runtime.mark_time(), now_ns()

    def _goes_on(self) -> bool:
        block, took_s = self.block, (now_ns() - self._start_ns) / 1e9
        calls = self._until - self._timed_from
        lacks_calls = calls < block["least_calls"] and took_s < block["most_s"]
        goes_on = bool(took_s < block["least_s"] or lacks_calls) and calls != block["most_calls"]
        link = os.path.join(self._loop.watch.journal.folder, "after-call-%d" % self._until)
        return first_answer(link, str(goes_on)) == "True"

    def _take_next_order(self) -> None:
        loop = self._loop
        loop.drain()
        loop.window.close()
        self.number += 1
        block = self._await_order()
        if block is None:
            loop.stop()
            return
        loop.fixes.switch_to(block["fixes"], block["begins_comparison"])
        self.log.clear()
        self._take(block, loop.training_calls)
        self.trainer.begin_block()
        loop.watch.step_start_ns = now_ns()
        if block["diagnosis"]:
            loop.begin_diagnosis()

    def _await_order(self) -> Optional[Block]:
        folder = self._loop.watch.journal.folder
        while os.path.isdir(folder):
            try:
                with open(os.path.join(folder, "order-%d" % self.number), "rb") as file:
                    return json.loads(file.read())  # type: ignore[no-any-return]
            except FileNotFoundError:
                time.sleep(ORDER_POLL_S)
        return None

    def end(self) -> None:
        """The job is ending by itself."""
        if not self.is_settling and self._loop.watch.steps:
            self._report(self._loop.watch.step_start_ns - self._start_ns, ended=True)

    def _report(self, took_ns: int, ended: bool) -> None:
        loop, before, self._at_start = self._loop, self._at_start or {}, None
        totals = self._totals(loop.training_calls)
        result = {
            "number": self.number,
            "world_size": place_in_job()[1] or 1,
            "ended": ended,
            "inference": loop.inference.is_on,
            "calls_so_far": loop.training_calls,
            "took_ns": took_ns,
            "timed": {name: total - before.get(name, 0) for name, total in totals.items()},
            "whole": {name: total - self._at_order.get(name, 0) for name, total in totals.items()},
            "peak_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
            "graph_runtime": not loop.runtime.is_eager,
            "loader": self.facts.get("loader"),
            "fixes": [each._asdict() for each in loop.fixes.read_back()],
            "unswitchable": loop.fixes.unswitchable() if not self.number else [],
            **self._work_per_step(),
            **loop.runtime.memory_use(),
            **self.trainer.block_facts(),
        }
        if self.block["checks"]:
            result["checked"] = {**self.log.facts(), **self.facts, **self.trainer.checked_facts()}
        loop.watch.journal.write(records.BlockResult(result))

    def _work_per_step(self) -> Dict[str, float]:
        """Where few steps are counted, all are alike but for an epoch's short last batch."""
        rows = self._counts if self.block["counts"] else sorted(self._counts)[-1:]
        means = {}
        for column, name in enumerate(("samples", "tokens", "positions"), 1):
            known = [row for row in rows if row[column] > 0]
            if len(known) > 0.9 * len(rows):
                total = sum(row[0] * row[column] for row in known)
                means[name] = total / sum(row[0] for row in known)
        return means
