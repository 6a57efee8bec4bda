"""Runs the blocks that `run --auto` orders. This is the user's real run: it never waits for one."""

import contextlib
import json
import os
from collections import deque
from typing import Any, Deque, Dict, Generator, Iterator

from . import records
from .clock import now_ns
from .ranks import first_answer, place_in_job
from .runtime import Trainer
from .watch import WARM_UP_STEPS

LONGEST_POLL_NS = 500000000
ANSWERS_KEPT = 64


class OnlineTrial:
    def __init__(self, loop: Any) -> None:
        self.trainer = Trainer()  # An adapter puts its own here.
        self._loop = loop
        self._due_call = WARM_UP_STEPS
        self._waits = self._follow_orders()
        self._answers: Deque[str] = deque()

    def calls_to_leave_alone(self) -> int:
        return int(self._due_call - self._loop.training_calls - 1)

    def after_call(self) -> None:
        if self._loop.training_calls >= self._due_call:
            self._due_call = self._loop.training_calls + next(self._waits)

    def _follow_orders(self) -> Iterator[int]:
        """Yields how many calls of the training step to let pass."""
        loop, number = self._loop, 0
        while True:
            number += 1
            order = yield from self._await_order(number)
            loop.window.allow(False)
            for place, block in enumerate(order["blocks"]):
                loop.fixes.switch_to(block["fixes"])
                yield block["settle_calls"]
                before = self._totals()
                self.trainer.begin_timed_steps()
                mark = loop.runtime.mark_time()
                yield block["timed_calls"]
                self._report(number + place, loop.runtime.time_since_ns(mark), before)
            number += max(len(order["blocks"]) - 1, 0)
            loop.fixes.switch_to(order["kept"], releases=not order["blocks"])
            if order["diagnosis"]:
                loop.begin_diagnosis()

    def _await_order(self, number: int) -> Generator[int, None, Any]:
        """The longer it has waited, the less often it looks."""
        loop, began_ns = self._loop, now_ns()
        path = os.path.join(loop.watch.journal.folder, "order-%d" % number)
        while True:
            wait_ns = min((now_ns() - began_ns) // 8, LONGEST_POLL_NS)
            calls = wait_ns // max(loop.watch.typical_step_ns(), 1) + 1
            is_due = not loop.window.is_open and os.access(path, os.F_OK)
            calls = self._agree(
                "wait-for-%d-at-call-%d" % (number, loop.training_calls), 0 if is_due else calls
            )
            if not calls:
                with open(path, "rb") as file:
                    return json.loads(file.read())
            yield calls

    def _agree(self, question: str, calls: int) -> int:
        self._answers.append(os.path.join(self._loop.watch.journal.folder, question))
        if len(self._answers) > ANSWERS_KEPT:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self._answers.popleft())
        return int(first_answer(self._answers[-1], str(calls)))

    def _totals(self) -> Dict[str, int]:
        watch, calls = self._loop.watch, self._loop.training_calls
        return dict(watch.spent, calls=calls, steps=watch.steps, input_ns=watch.all_input_ns)

    def _report(self, number: int, took_ns: int, before: Dict[str, int]) -> None:
        loop = self._loop
        timed = {name: total - before.get(name, 0) for name, total in self._totals().items()}
        result: Dict[str, Any] = {
            "number": number,
            "world_size": place_in_job()[1] or 1,
            "calls_so_far": loop.training_calls,
            "took_ns": took_ns,
            "timed": timed,
            "whole": timed,
            "graph_runtime": not loop.runtime.is_eager,
            "fixes": [each._asdict() for each in loop.fixes.read_back()],
            "unswitchable": loop.fixes.unswitchable(),
            **self.trainer.block_facts(),
        }
        loop.watch.journal.write(records.BlockResult(result))
