"""Decides when the stack sampler runs, and how closely it looks."""

from typing import Callable, Tuple

from . import records
from .clock import now_ns
from .sampler import CLOSE_SAMPLES, DEVICE_AT_WORK, Sampler
from .steps import PROFILED, TRACED, WARM_UP_STEPS
from .watch import Watch

# Stacks are sampled closely again whenever the pace has changed this much.
NEW_PACE, LATER_CLOSE_SAMPLES, MOST_LOOKS = 1.3, 120, 24
LEAST_SILENCE_NS = 2000000000
STALL_MARGIN_NS = 5000000
LONGEST_STALL_NS = 2000000000  # By then there are samples enough.
WORKER_INTERVAL_S, QUIET_WORKER_INTERVAL_S = 0.004, 2.0


class Sampling:
    def __init__(self, watch: Watch) -> None:
        self.is_wanted = True  # Otherwise only a stack that stands still is recorded.
        self.samples_helpers = False  # Whether other threads may build batches unannounced.
        # Asked by the sampler's thread, of a runtime that computes on threads of its own.
        self.is_device_at_work: Callable[[], bool] = lambda: False
        self._watch = watch
        watch.spans.on_new_thread = self.stop
        self.reset()

    def reset(self) -> None:
        watch = self._watch
        self.sampler = Sampler(watch.journal, watch.stacks, self._status, self._is_stalled)
        self.sampler.helper_folders = self._helper_folders
        self.sampler.before_record = self._before_sample
        self._first_role = "starting"
        self._activity_seen = self._active_ns = 0
        self._looks = self._looked_at_pace_ns = 0

    def stop(self) -> None:
        self.sampler.stop()

    def resume(self) -> None:
        """Start the sampler, or restart it in the way that the step in progress calls for."""
        sampler, steps = self.sampler, self._watch.steps
        if not (self._watch.hooks.is_active and self._watch.spans.is_training_thread()):
            return
        is_starting = steps.count < WARM_UP_STEPS
        is_quiet = steps.phase in (TRACED, PROFILED) or not self.is_wanted
        if is_starting:
            self._looks = 0
        elif sampler.close_left > 0 and self._looks == 1:  # The first steps' pace does not last.
            self._looked_at_pace_ns = steps.typical_ns()
        elif not (is_quiet or sampler.close_left > 0) and self._has_new_pace():
            self._plan_close_samples()
        if sampler.running and is_quiet == sampler.is_quiet:
            return
        sampler.stop()
        sampler.is_starting, sampler.is_quiet = is_starting and sampler.close_left <= 0, is_quiet
        # Spread the close samples over several steps, however long those are.
        sampler.close_interval_s = max(0.001, min(steps.recent_ns, default=0) / 50e9)
        sampler.start()

    def sample_closely(self) -> None:
        """Take the next samples close together, since only those see short stretches of Python."""
        self._plan_close_samples()
        self.resume()

    def sample_worker(self, is_closely: bool) -> None:
        """Sample this process as a loader's worker. Otherwise than closely, only for a hang."""
        sampler, self._first_role = self.sampler, "worker"
        sampler.stop()
        sampler.is_starting, sampler.quiet_interval_s = False, QUIET_WORKER_INTERVAL_S
        sampler.is_quiet = sampler.skips_untimed = not is_closely
        if is_closely:
            self._watch.process.introduce("worker")
            sampler.close_left, sampler.close_interval_s = CLOSE_SAMPLES, WORKER_INTERVAL_S
        sampler.start()

    def _plan_close_samples(self) -> None:
        if self._looks < MOST_LOOKS:
            self.sampler.stop()
            self.sampler.close_left = LATER_CLOSE_SAMPLES if self._looks else CLOSE_SAMPLES
            self._looks, self._looked_at_pace_ns = self._looks + 1, self._watch.steps.typical_ns()

    def _has_new_pace(self) -> bool:
        before_ns, pace_ns = self._looked_at_pace_ns, self._watch.steps.typical_ns()
        return not (self._looks and before_ns / NEW_PACE <= pace_ns <= before_ns * NEW_PACE)

    # The rest runs on the sampler's thread.

    def _helper_folders(self) -> Tuple[str, ...]:
        return self._watch.process.framework_folders if self.samples_helpers else ()

    def _status(self) -> Tuple[int, int]:
        spans = self._watch.spans
        at_work = not spans.depth and self.is_device_at_work()
        return DEVICE_AT_WORK if at_work else int(spans.depth > 0), spans.collections.total_ns()

    def _is_stalled(self) -> bool:
        steps = self._watch.steps
        late_ns = now_ns() - steps.start_ns - 3 * steps.typical_ns()
        is_stalled = STALL_MARGIN_NS < late_ns < LONGEST_STALL_NS
        if is_stalled and not self._watch.hooks.adds_detail:
            self._watch.runtime.look_for_evaluation()
        return is_stalled

    def _before_sample(self) -> None:
        watch = self._watch
        if watch.process.role is None:
            watch.process.introduce(self._first_role)
        if watch.spans.activity != self._activity_seen:
            self._activity_seen, at_ns = watch.spans.activity, now_ns()
            if at_ns > max(watch.steps.start_ns, self._active_ns) + LEAST_SILENCE_NS:
                self._active_ns = at_ns
                watch.journal.write(records.Active(at_ns))
