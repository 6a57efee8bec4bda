"""What is known about the step in progress, whatever the framework."""

import os
import sys
import threading
from collections import Counter, deque
from typing import Any, Callable, Deque, List, Optional, Tuple

from .. import START_FOLDER
from . import records
from .clock import now_ns
from .garbage import CollectionTimer
from .journal import Journal
from .lines import STANDARD_LIBRARY, LineTracer
from .ranks import place_in_job, starter_pid
from .sampler import CLOSE_SAMPLES, DEVICE_AT_WORK, Sampler
from .stacks import Stacks

# How far the probe disturbed a step. The journal reader shares these numbers.
PLAIN, TRACED, PROFILED, RECOVERING, PARTIAL = range(5)
ABSENT = -1
WARM_UP_STEPS = 3
# How a step was told: by an optimizer, by changed weights, or as a call of an untrained model.
ANNOUNCED, INFERRED, MODEL_CALL = range(3)
# Stacks are sampled closely again whenever the pace has changed this much.
NEW_PACE, LATER_CLOSE_SAMPLES, MOST_LOOKS = 1.3, 120, 24
LEAST_SILENCE_NS = 2000000000

Entered = Tuple[int, int]


class Counts:
    """Samples, real tokens, and token positions with padding; zero where they are unknown."""

    __slots__ = ("positions", "samples", "tokens")

    def __init__(self, samples: int = 0, tokens: int = 0, positions: int = 0) -> None:
        self.samples = samples
        self.tokens = tokens
        self.positions = positions

    def add(self, other: "Counts") -> None:
        self.samples += other.samples
        self.tokens += other.tokens
        self.positions += other.positions


class Watch:
    def __init__(self, journal: Journal, is_stalled: Callable[[], bool]) -> None:
        self.framework_folders: Tuple[str, ...] = ()
        self._is_stalled = is_stalled  # Whether the step in progress is far later than most.
        # Asked by the sampler's thread, of a runtime that computes on threads of its own.
        self.is_device_at_work: Callable[[], bool] = lambda: False
        self.samples_stacks = True  # Otherwise only one that stands still is recorded.
        self.announces_pauses = False
        self.samples_helpers = False  # Whether other threads may build batches unannounced.
        self.import_ns = 0
        self._role: Optional[str] = None
        self.collections = CollectionTimer(self._note_collection)
        self.restart(journal)

    def add_framework(self, folder: str) -> None:
        """A line inside NumPy's wrappers tells the user as little as one inside the framework's."""
        folders = (folder, os.path.join(os.path.dirname(folder), "numpy"))
        self.framework_folders += tuple(os.path.join(each, "") for each in folders)
        self.tracer.skip(self.framework_folders)
        role, self._role = self._role, None
        if role:
            self.introduce(role)

    def restart(self, journal: Journal) -> None:
        """Begin afresh, as a forked child must."""
        self.journal = journal
        self.active = True
        self.stacks = Stacks(journal)
        self.sampler = Sampler(journal, self.stacks, self._status, self._is_stalled)
        self.sampler.helper_folders = lambda: self.framework_folders if self.samples_helpers else ()
        self.sampler.before_record = self._before_sample
        self.activity = self._activity_seen = self._active_ns = 0  # It counts hooks that have run.
        self._looks = self._looked_at_pace_ns = 0
        self.is_worker = False
        self.tracer = LineTracer(self.stacks, self.framework_folders)
        self.thread = threading.get_ident()
        self.phase = PLAIN
        self.steps = 0
        self.last_step: Any = None  # Of those that were watched in detail.
        self.all_input_ns = 0
        self.spent: Any = Counter()  # For each cause of a span, its `_ns` and its `_count`.
        self.recent_step_ns: Deque[int] = deque(maxlen=5)
        self.depth = 0
        self.in_spans_ns = 0
        self.step_start_ns = now_ns()
        self._role = None
        self._clear_step()

    def forget_steps(self) -> None:
        self.steps = self.all_input_ns = self._looks = 0
        self.recent_step_ns.clear()
        self._clear_step()

    def _clear_step(self) -> None:
        self.fetched = Counts()
        self.forwarded = Counts()
        self.input_ns = 0
        self.backward_passes = 0
        self._counted = True
        self._gc_before_ns = self.collections.total_ns()

    @property
    def claimed_ns(self) -> int:
        """Time already charged to some cause, so that an enclosing span can leave it out."""
        return self.in_spans_ns + self.collections.total_ns()

    def _status(self) -> Tuple[int, int]:
        at_work = not self.depth and self.is_device_at_work()
        return DEVICE_AT_WORK if at_work else int(self.depth > 0), self.collections.total_ns()

    def is_training_thread(self) -> bool:
        return threading.get_ident() == self.thread

    def adopt_thread(self) -> None:
        """Training runs on the calling thread from here on."""
        if not self.is_training_thread():
            self.sampler.stop()
            self.thread = threading.get_ident()

    def here(self) -> int:
        return self.stacks.capture(sys._getframe(1))

    def introduce(self, role: str) -> None:
        if self._role == role:
            return
        self._role = role
        main = sys.modules.get("__main__")
        script = None if getattr(main, "__spec__", None) else getattr(main, "__file__", None)
        process = records.Process(
            role,
            os.getpid(),
            starter_pid(),
            *place_in_job(),
            script,
            "%d.%d.%d" % sys.version_info[:3],
            START_FOLDER,
            STANDARD_LIBRARY,
            list(self.framework_folders),
        )
        self.journal.write(process)
        self.journal.write(records.Imported(self.import_ns))

    def _before_sample(self) -> None:
        """On the sampler's thread."""
        if self._role is None:
            self.introduce("worker" if self.is_worker else "starting")
        if self.activity != self._activity_seen:
            self._activity_seen, at_ns = self.activity, now_ns()
            if at_ns > max(self.step_start_ns, self._active_ns) + LEAST_SILENCE_NS:
                self._active_ns = at_ns
                self.journal.write(records.Active(at_ns))

    def note_training_call(self, takes_batch: bool) -> None:
        self.journal.write(records.TrainingCall(self.here(), takes_batch))

    def announce_pause(self) -> None:
        if self.announces_pauses:
            self.journal.write(records.Paused(now_ns()))

    def enter(self) -> Entered:
        self.depth += 1
        self.activity += 1
        self.tracer.paused = True
        return now_ns(), self.claimed_ns

    def leave_unclaimed(self, entered: Entered) -> Tuple[int, int]:
        """The time now, and the time since `enter` that no nested span has claimed."""
        end_ns = now_ns()
        self.depth -= 1
        self.tracer.paused = self.depth > 0
        return end_ns, end_ns - entered[0] - (self.claimed_ns - entered[1])

    def leave(self, cause: str, entered: Entered) -> None:
        end_ns, own_ns = self.leave_unclaimed(entered)
        self.claim(cause, entered[0], end_ns, own_ns, self.here())

    def claim(self, cause: str, start_ns: int, end_ns: int, own_ns: int, stack: int) -> None:
        self.in_spans_ns += own_ns
        self.spent.update({cause + "_ns": own_ns, cause + "_count": 1})
        self.journal.write(records.Span(cause, start_ns, end_ns, own_ns, stack))

    def claim_past(self, cause: str, took_ns: int) -> None:
        end_ns = now_ns()
        self.claim(cause, end_ns - took_ns, end_ns, took_ns, self.here())

    def _note_collection(self, start_ns: int, end_ns: int, stack: int) -> None:
        if self.active and self.steps:
            self.spent.update({"gc_ns": end_ns - start_ns, "gc_count": 1})
            self.journal.write(records.Span("gc", start_ns, end_ns, end_ns - start_ns, stack))

    def typical_step_ns(self) -> int:
        recent = sorted(self.recent_step_ns)
        return recent[(len(recent) - 1) // 2] if recent else 0

    def end_step(self, end_ns: int, inferred: int) -> None:
        self.steps += 1
        self.all_input_ns += self.input_ns
        samples = self.fetched.samples or self.forwarded.samples
        text = self.fetched if self.fetched.positions else self.forwarded
        step = self.last_step = records.Step(
            inferred,
            self.step_start_ns,
            end_ns,
            self.phase,
            self._counted,
            samples or ABSENT,
            text.tokens if text.positions else ABSENT,
            text.positions or ABSENT,
            self.backward_passes,
            self.input_ns,
            self.collections.total_ns() - self._gc_before_ns,
        )
        self.journal.write_numbers(records.Step, [step])
        if self.phase == PLAIN:
            self.recent_step_ns.append(end_ns - self.step_start_ns)
        self.step_start_ns = end_ns
        self._clear_step()

    def end_uncounted_steps(self, steps: List[Tuple[int, int, int]], inferred: int) -> None:
        """Each has its end, and the running totals of input and collection time."""
        rows, input_before_ns, uncounted = [], 0, (PLAIN, False, *[ABSENT] * 4)
        for end_ns, input_ns, gc_ns in steps:
            own_ns = (input_ns - input_before_ns, gc_ns - self._gc_before_ns)
            rows.append((inferred, self.step_start_ns, end_ns, *uncounted, *own_ns))
            self.step_start_ns, input_before_ns, self._gc_before_ns = end_ns, input_ns, gc_ns
        self.journal.write_numbers(records.Step, rows)
        self.steps += len(steps)
        self.input_ns -= input_before_ns
        self.all_input_ns += input_before_ns
        self._counted = False  # The step in progress began unobserved.

    def keep_sampling(self) -> None:
        sampler, is_starting = self.sampler, self.steps < WARM_UP_STEPS
        if not (self.active and self.is_training_thread()):
            return
        is_quiet = self.phase in (TRACED, PROFILED) or not self.samples_stacks
        if sampler.close_left > 0 and self._looks == 1:  # The first steps' pace does not last.
            self._looked_at_pace_ns = self.typical_step_ns()
        elif not (is_starting or is_quiet or sampler.close_left > 0) and self._has_new_pace():
            self.sample_closely()
        if sampler.running and is_quiet == sampler.is_quiet:
            return
        sampler.stop()
        sampler.is_starting, sampler.is_quiet = is_starting and sampler.close_left <= 0, is_quiet
        # Spread the close samples over several steps, however long those are.
        sampler.close_interval_s = max(0.001, min(self.recent_step_ns, default=0) / 50e9)
        sampler.start()

    def _has_new_pace(self) -> bool:
        before_ns, pace_ns = self._looked_at_pace_ns, self.typical_step_ns()
        return not (self._looks and before_ns / NEW_PACE <= pace_ns <= before_ns * NEW_PACE)

    def sample_closely(self) -> None:
        """Only close samples see short stretches of Python. `keep_sampling` then starts them."""
        if self._looks < MOST_LOOKS:
            self.sampler.stop()
            self.sampler.close_left = LATER_CLOSE_SAMPLES if self._looks else CLOSE_SAMPLES
            self._looks, self._looked_at_pace_ns = self._looks + 1, self.typical_step_ns()
