"""A thread that looks at another thread's stack now and then, to put lines to time."""

import _thread
import random
import signal
import sys
import threading
import time
from functools import partial
from types import FrameType
from typing import Any, Callable, Dict, Optional, Tuple

from . import records
from .clock import now_ns, own_cpu_clock
from .journal import Journal
from .process import is_standard
from .stacks import Stacks, files_on_stack, look_after, walk_other
from .transparent import PROBE_FOLDER

DEVICE_AT_WORK = 2  # Beside 1, for a thread that a hook is timing.
CLOSE_SAMPLES = 300
SPARSE_INTERVAL_S = 0.1
STALL_INTERVAL_S = 0.02
START_UP_INTERVAL_S = 0.03
# At the default of 5 ms the sampler only gets the GIL when an operator lets go of it, and so
# never sees a short stretch of pure Python.
CLOSE_SWITCH_INTERVAL_S = 0.00005


class Sampler:
    """Samples closely at first, then sparsely for as long as the job runs.

    `status` gives 1 if a hook is timing the thread now, and the total time in collections.
    """

    is_starting = True
    is_quiet = False  # It then records only a stack that has not moved, for a hang to show.
    quiet_interval_s = 0.5
    skips_untimed = False

    def __init__(
        self,
        journal: Journal,
        stacks: Stacks,
        status: Callable[[], Tuple[int, int]],
        is_stalled: Callable[[], bool],
    ) -> None:
        self.close_interval_s = 0.001
        self.close_left = 0
        self.running = False
        # Given the framework's folders, other threads are sampled whenever this one is held up.
        self.helper_folders: Callable[[], Tuple[str, ...]] = lambda: ()
        self.before_record: Callable[[], None] = lambda: None
        self.on_waking: Callable[[], None] = lambda: None
        self._journal = journal
        self._stacks = stacks
        self._status = status
        self._is_stalled = is_stalled
        self._random = random.Random(0)  # The job's own generator must not advance.
        self._born_ns = now_ns()
        self._usual_switch_s: Optional[float] = None
        self._halt = self._alive = _thread.allocate_lock()

    def start(self) -> None:
        """Sample the calling thread, from one that `threading` does not list or wait for."""
        self._halt, self._alive = _thread.allocate_lock(), _thread.allocate_lock()
        self._halt.acquire()
        self._alive.acquire()
        if self.close_left > 0 and not self.is_quiet:
            self._usual_switch_s = sys.getswitchinterval()
            sys.setswitchinterval(CLOSE_SWITCH_INTERVAL_S)
        arguments = (_thread.get_ident(), own_cpu_clock(), self._halt, self._alive)
        self.running = True
        # The new thread inherits the mask, and so never takes a signal that is meant for the job.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.Signals)
        try:
            _thread.start_new_thread(self._run, arguments)
        except RuntimeError as error:  # At the limit on threads.
            self._alive.release()
            self._restore_switching()
            self._journal.note_failure("stack sampling", error)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def stop(self) -> None:
        if self.running:
            self.running = False
            self._halt.release()
            self._alive.acquire(timeout=1.0)
            self._journal.flush()

    def _restore_switching(self) -> None:
        usual, self._usual_switch_s = self._usual_switch_s, None
        # If the job has set an interval of its own since, that one stays.
        if usual is not None and abs(sys.getswitchinterval() - CLOSE_SWITCH_INTERVAL_S) < 2e-6:
            sys.setswitchinterval(usual)

    def _interval_s(self) -> float:
        if self.is_quiet:
            return self.quiet_interval_s
        if self.is_starting:
            return min(max(START_UP_INTERVAL_S, (now_ns() - self._born_ns) / 3e11), 1.0)
        if self.close_left > 0:
            return self.close_interval_s
        self._restore_switching()
        # A long run has samples enough, and its journal should stay small.
        least_s = STALL_INTERVAL_S if self._is_stalled() else SPARSE_INTERVAL_S
        return min(max(least_s, (now_ns() - self._born_ns) / 2e12), 1.0)

    def _run(self, target: int, cpu_clock: Optional[int], halt: Any, alive: Any) -> None:
        self._journal.background_thread = _thread.get_ident()
        try:
            self._sample(target, cpu_clock, halt)
        except OSError:
            pass  # The thread has ended, and its clock with it.
        except Exception as error:
            self._journal.note_failure("stack sampling", error)
        finally:
            self._journal.background_thread = None  # Another thread may get the same id.
            self._restore_switching()
            alive.release()

    def _sample(self, target: int, cpu_clock: Optional[int], halt: Any) -> None:
        def cpu_ns() -> int:
            return 0 if cpu_clock is None else time.clock_gettime_ns(cpu_clock)

        before, latest_place = (now_ns(), cpu_ns(), self._status()[1]), None
        while True:
            # Random waits cannot fall into step with the job.
            wait_s = self._interval_s() * self._random.uniform(0.5, 1.5)
            due_ns = now_ns() + int(wait_s * 1e9)
            frames, places = look_after(partial(halt.acquire, True, wait_s), target)
            if not places or self._journal.broken:
                return
            # A frame keeps its variables alive, so it must go before anything here can block.
            is_waiting = _is_waiting(frames.pop(target))
            timed, gc_ns = self._status()
            after = (now_ns(), cpu_ns(), gc_ns)
            self.on_waking()
            if self.is_quiet:
                earlier, latest_place = latest_place, places[0]
                if earlier != latest_place or (self.skips_untimed and not timed):
                    frames.clear()
                    before = after
                    continue
            self.before_record()
            stack = self._stacks.number_of(places)
            weight_ns = max(after[0] - before[0] - (after[2] - before[2]), 0)
            ran_ns = -1 if cpu_clock is None else after[1] - before[1]
            close = self.close_left > 0 and not self.is_quiet
            fields = (after[0], weight_ns, ran_ns, after[0] - due_ns, stack, timed, close)
            self._journal.write_numbers(records.Sample, fields)
            folders = self.helper_folders()
            if not self.is_starting and (is_waiting or (timed and folders)):
                self._sample_helpers(frames, weight_ns, folders)
            # A frame that is held keeps its tensors alive.
            frames.clear()
            self.close_left -= close
            before = after

    def _sample_helpers(
        self, frames: Dict[int, FrameType], weight_ns: int, folders: Tuple[str, ...]
    ) -> None:
        """Sample the job's other threads, since the training thread may be waiting for one."""
        for frame in frames.values():
            if not _is_waiting(frame) and _runs_the_job(frame, folders):
                stack = self._stacks.number_of(walk_other(frame))
                fields = (now_ns(), weight_ns, -1, 0, stack, 1, 1)
                self._journal.write_numbers(records.HelperSample, fields)


def _is_waiting(frame: FrameType) -> bool:
    return frame.f_code.co_filename == threading.__file__


def _runs_the_job(leaf: FrameType, framework_folders: Tuple[str, ...]) -> bool:
    """Whether any of the stack is the job's code or a library's."""
    not_the_jobs = (PROBE_FOLDER, "<frozen", *framework_folders)
    return any(
        not (is_standard(file) or file.startswith(not_the_jobs)) for file in files_on_stack(leaf)
    )
