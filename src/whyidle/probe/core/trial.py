"""Runs the blocks of steps that the launcher orders, and journals what each one took.

Every rank gets the same orders, and begins and ends each at the same call of the training step.
Under `tune` the job waits for its next order. The user's real run trains on, and looks for one.
"""

import contextlib
import itertools
import json
import os
import resource
import time
from typing import Any, Dict, Generator, Iterator, List, Optional, Tuple

from ..plan import Block, Plan
from . import records, variables
from .clock import now_ns
from .fix import FixSet
from .phases import Phases
from .ranks import Agreement, place_in_job
from .steps import MODEL_CALL
from .training_log import TrainingLog
from .watch import Watch
from .window import Window

ORDER_POLL_S = 0.002
LONGEST_POLL_NS = 500000000
# A real run that has had no order for this long switches off what was on trial.
REVERT_AFTER_NS = 2000000000
# Early, while there is much to learn, and once each optimizer has its state.
SNAPSHOT_CALL = 2

Totals = Dict[str, int]


class Trainer:
    """What a trial asks of the adapter that can change the job's input and rewind its training."""

    def begin_block(self, block: Block) -> None:
        """Get ready for a block, whose fixes have just been switched."""

    def before_step_ends(self) -> None:
        """Hand the log what belongs to the step that has just been made."""

    def after_call(self) -> None:
        """Follow a call of the training step. It runs after every call in a block with checks."""

    def begin_timed_steps(self) -> None:
        """Note that the block's settling steps are over."""

    def block_facts(self) -> Dict[str, Any]:
        """Return further fields for the block's result."""
        return {}

    def checked_facts(self) -> Dict[str, Any]:
        """Return further fields for the result of a block with checks."""
        return {}


class Trial:
    def __init__(
        self,
        watch: Watch,
        plan: Plan,
        fixes: FixSet,
        log: TrainingLog,
        window: Window,
        phases: Phases,
    ) -> None:
        assert plan.trial is not None
        self.due_call = 0  # When `after_call` must next run.
        self.counts_steps = True  # Whether every step's samples must be counted until then.
        self._watch, self._fixes, self._log = watch, fixes, log
        self._window, self._phases = window, phases
        self._may_wait = watch.spans.announces_pauses = plan.is_sandboxed
        self._trainer = Trainer()
        self._agreement = Agreement(watch.journal.folder)
        self._number, self._is_inference = 0, False
        self._spent: Totals = {}  # By the end of the latest step.
        self._take(plan.trial)
        self._schedule = self._run_blocks()

    def use(self, trainer: Trainer) -> None:
        self._trainer = trainer
        trainer.begin_block(self._block)

    @property
    def wants_stacks(self) -> bool:
        return self._block.diagnosis is not None or not self._may_wait

    def after_call(self, step: records.Step, steps_in_call: int) -> bool:
        """Follow a call of the training step. Return False if there are no more orders."""
        steps = self._watch.steps
        self._trainer.before_step_ends()
        self._log.end_call(steps_in_call, step, steps.count, is_first=steps.calls == 1)
        self._spent = dict(self._watch.spans.spent)
        self._is_inference = step.inferred == MODEL_CALL
        if step.counted and (self.counts_steps or self._at_start is not None):
            self._counts.append((steps_in_call, step.samples, step.tokens, step.positions))
        self._trainer.after_call()
        while steps.calls >= self.due_call:
            self.due_call = next(self._schedule, -1)
            if self.due_call < 0:
                return False
        return True

    def _take(self, block: Block) -> None:
        self._block, self._log.is_kept = block, block.checks or block.fingerprints
        self._log.prints.is_kept = block.fingerprints
        self._counts: List[Tuple[int, int, int, int]] = []
        self._at_order = self._totals()
        self._at_start: Optional[Totals] = None
        self._window.allow(block.diagnosis == "profiled")

    def _run_blocks(self) -> Iterator[int]:
        """Yield the number of each call after which there is something to do."""
        watch, first_call = self._watch, 0
        while True:
            self.counts_steps, timed_from = True, first_call + self._block.settle_calls
            yield timed_from
            mark = self._begin_timing()
            for calls in itertools.count(self._block.timed_calls, self._block.timed_calls):
                yield timed_from + calls
                if not self._goes_on(calls):
                    break
            self._report(watch.runtime.time_since_ns(mark), ended=False)
            self._number, self.counts_steps = self._number + 1, False
            block = self._wait_for_order() if self._may_wait else (yield from self._train_on())
            if block is None:
                return
            self._begin(block)
            first_call = watch.steps.calls

    def _begin(self, block: Block) -> None:
        if block.takes_turns:
            _move_to_core(self._number + (place_in_job()[0] or 0))
        self._fixes.switch_to(block.fixes, releases=block.begins_comparison)
        self._log.clear()
        self._take(block)
        self._trainer.begin_block(block)
        if self._may_wait:
            self._watch.steps.start_ns = now_ns()
        if block.diagnosis:
            self._phases.begin_diagnosis()

    def _begin_timing(self) -> Any:
        self.counts_steps = self._block.counts
        if self._block.replay:
            self._log.clear()
        if self._block.counts:
            del self._counts[:]
        self._at_start = self._totals()
        self._at_order = self._at_order if self._number else self._at_start
        self._trainer.begin_timed_steps()
        mark, self._start_ns = self._watch.runtime.mark_time(), now_ns()
        return mark

    def _goes_on(self, calls: int) -> bool:
        block, took_s = self._block, (now_ns() - self._start_ns) / 1e9
        lacks_calls = calls < block.least_calls and took_s < block.most_s
        goes_on = (took_s < block.least_s or lacks_calls) and calls != block.most_calls
        return bool(self._agreement.on("go-on-%d-%d" % (self._number, calls), goes_on))

    def _order_path(self) -> str:
        return os.path.join(self._watch.journal.folder, "order-%d" % self._number)

    def _read_order(self) -> Optional[Block]:
        with open(self._order_path(), "rb") as file:
            fields = json.loads(file.read())
        return None if fields is None else Block(**fields)

    def _wait_for_order(self) -> Optional[Block]:
        self._watch.drain()
        self._window.close()
        while not os.access(self._order_path(), os.F_OK):
            if not os.path.isdir(self._watch.journal.folder):
                return None
            time.sleep(ORDER_POLL_S)
        return self._read_order()

    def _train_on(self) -> Generator[int, None, Optional[Block]]:
        """Let the job train until an order is there. The longer that takes, the rarer the looks."""
        steps, began_ns = self._watch.steps, now_ns()
        on_trial = self._block.fixes != self._block.kept
        for look in itertools.count():
            waited_ns = now_ns() - began_ns
            wait_ns = min(waited_ns // 8, LONGEST_POLL_NS)
            is_there = not self._window.is_open and os.access(self._order_path(), os.F_OK)
            calls = 0 if is_there else wait_ns // max(steps.typical_ns(), 1) + 1
            question = "%d-%d" % (self._number, look)
            calls = self._agreement.on("wait-" + question, calls)
            if not calls:
                break
            if on_trial and self._agreement.on("revert-" + question, waited_ns > REVERT_AFTER_NS):
                on_trial = False
                self._fixes.switch_to(self._block.kept, releases=True)
            yield steps.calls + calls
        return self._read_order()

    def end(self) -> None:
        """Report the block in progress, as the job ends by itself."""
        steps = self._watch.steps
        if self._at_start is not None and steps.count:
            self._report(steps.start_ns - self._start_ns, ended=True)

    def _totals(self) -> Totals:
        steps = self._watch.steps
        totals = dict(
            self._spent, calls=steps.calls, steps=steps.count, input_ns=steps.all_input_ns
        )
        return dict(totals, **_kernel_totals()) if self._block.takes_turns else totals

    def _report(self, took_ns: int, ended: bool) -> None:
        watch, totals = self._watch, self._totals()
        before, self._at_start = self._at_start or {}, None
        # In a real run, the peak that this resets is the job's own figure.
        memory = watch.runtime.memory_use() if self._may_wait else {}
        result = {
            "number": self._number,
            "rank": place_in_job()[0] or 0,
            "world_size": place_in_job()[1] or 1,
            "ended": ended,
            "inference": self._is_inference,
            "calls_so_far": watch.steps.calls,
            "steps_so_far": watch.steps.count,
            "took_ns": took_ns,
            "timed": {name: total - before.get(name, 0) for name, total in totals.items()},
            "whole": {name: total - self._at_order.get(name, 0) for name, total in totals.items()},
            "peak_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
            "memory_of": "gpu" if "peak_bytes" in memory else "process",
            "graph_runtime": not watch.runtime.is_eager,
            "loader": self._log.facts.get("loader"),
            "fixes": [each._asdict() for each in self._fixes.read_back()],
            "unswitchable": [] if self._number else self._fixes.unswitchable(),
            **self._work_per_step(),
            **memory,
            **self._trainer.block_facts(),
            **(self._fixes.facts() if self._may_wait else {}),
        }
        if self._block.variables and not ended:
            result["frames"] = variables.read(self._block.variables)
            result["given_flags"] = variables.given_flags()
        if self._block.checks:
            result["checked"] = {**self._log.read(), **self._trainer.checked_facts()}
        if self._block.fingerprints:
            prints = self._log.prints
            # Graph runtimes multiply in TF32 on a GPU, unless they are told not to.
            prints.mixes_precision |= not watch.runtime.is_eager and "peak_bytes" in memory
            result["fingerprints"] = watch.hooks.attempt("results", prints.read, watch.steps.calls)
        watch.journal.write(records.BlockResult(result))

    def _work_per_step(self) -> Dict[str, float]:
        """Return a step's mean samples, tokens and positions, for those that were counted."""
        # Where few steps are counted, all are alike but for an epoch's short last batch.
        rows = self._counts if self._block.counts else sorted(self._counts)[-1:]
        means = {}
        for column, name in enumerate(("samples", "tokens", "positions"), 1):
            known = [row for row in rows if row[column] > 0]
            if len(known) > 0.9 * len(rows):
                total = sum(row[0] * row[column] for row in known)
                means[name] = total / sum(row[0] for row in known)
        return means


def _kernel_totals() -> Totals:
    """Return what the kernel has cost this thread, which differs by chance between processes."""
    usage = resource.getrusage(resource.RUSAGE_THREAD)
    totals = {"system_ns": int(usage.ru_stime * 1e9), "page_faults": usage.ru_minflt}
    with contextlib.suppress(OSError), open("/proc/thread-self/schedstat", "rb") as file:
        totals["runnable_ns"] = int(file.read().split()[1])
    return totals


def _move_to_core(number: int) -> None:
    """Begin a turn on the next core, or each job would keep to one, with that one's neighbours."""
    with contextlib.suppress(OSError):
        allowed = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, [allowed[number % len(allowed)]])
        os.sched_setaffinity(0, allowed)
