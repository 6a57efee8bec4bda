"""Searches the user's real run on a thread of the launcher, and again when its pace changes."""

import contextlib
import math
import threading
import time
from collections.abc import Callable
from pathlib import Path

from whyidle.model.plan import Plan, Setup
from whyidle.model.recording import Job, Recording
from whyidle.model.report import Report
from whyidle.model.trial import Totals
from whyidle.model.tuning import AutoRun, Risk, Trial
from whyidle.readers import live
from whyidle.tune import blocks, caching
from whyidle.tune.examination import Baseline
from whyidle.tune.online import result
from whyidle.tune.online.job import CACHE, JobEndedError, OnlineJob, OutOfReachError, whole_run
from whyidle.tune.pauses import Pauses, gain_with_pauses
from whyidle.tune.policy import Policy
from whyidle.tune.runner import Runner
from whyidle.tune.search import Search
from whyidle.tune.tally import Tally

NO_BUDGET_S = 1e9
PACE_STEPS, PACE_S, PACE_POLL_S = 20, 3.0, 1.0
CACHE_POLL_S = 0.2
NEW_PACE, TIMES_SEEN = 1.3, 2
# Each search costs the job a little, so each comes later than the last.
FIRST_REST_S, LONGEST_REST_S = 10.0, 1800.0
UNPROVEN_CACHE = "cache=true was in use, and the job ended before its gain could be proven."
ELSEWHERE = "--auto changed nothing: some of the job's ranks are out of its reach."


class OnlineSession:
    def __init__(self, allowed: Risk, say: Callable[[str], None]) -> None:
        self._policy, self._say = Policy(allowed, is_real_run=True), say
        self._state = result.AutoState(self._policy)
        self._job: OnlineJob | None = None
        self._started_s = time.monotonic()
        self._counted = (0, 0.0)  # The steps, and their time, that the saving so far covers.
        self._thread = threading.Thread(target=self._run, daemon=True)

    def plan(self, light: bool) -> Plan:
        first = blocks.for_diagnosis(NO_BUDGET_S, "light" if light else "profiled", checks=False)
        return Plan({}, trial=first, online=self._policy.fix_names)

    def follow(self, folder: Path, job_so_far: Callable[[], Job]) -> None:
        if self._job is None:
            self._job = OnlineJob(folder, job_so_far)
            self._thread.start()

    def end(self, folder: Path, job: Job) -> Recording:
        """Return the whole run's recording. Call this while its journals are still there."""
        self.follow(folder, lambda: job)
        assert self._job is not None
        self._job.has_ended.set()
        self._thread.join()
        return live.read(folder, job, whole_run)

    def result(self, whole: Report) -> tuple[AutoRun, Setup]:
        assert self._job is not None
        progress, state = self._job.progress, self._state
        pauses = Totals(steps=progress.steps, checkpoint_ns=round(1e9 * progress.paused_s))
        run = result.auto_run_of(state, whole, Pauses(pauses), time.monotonic() - self._started_s)
        return run, state.kept.setup if state.kept else Setup()

    def _run(self) -> None:
        job, state = self._job, self._state
        assert job is not None
        try:
            self._tune(job)
        except JobEndedError:
            state.notes += [UNPROVEN_CACHE] * job.is_cache_unproven
            if state.searches:
                state.searches[-1].withdraw_what_gave_up()
                self._count_saving(job)
        except OutOfReachError:
            state.notes.append(ELSEWHERE)
        except Exception as error:
            state.notes.append(f"--auto stopped looking, on an error of its own: {error!r}")
            job.caches = False
            with contextlib.suppress(OSError):  # A fix that was on trial must not stay on.
                job.train_on()
        if "cache" not in job.kept:
            job.stop_caching()

    def _tune(self, job: OnlineJob) -> None:
        """Search, and train with what was kept, in turn until the job ends."""
        state, runner, rest_s = self._state, Runner(job, NO_BUDGET_S), FIRST_REST_S
        search = Search(Tally(runner, lambda _: None, self._note_result), self._policy)
        while True:
            state.is_searching = True
            search.awaits_second_epoch = not job.has_warm_cache
            if search.tally.examined:
                search.try_candidates()
            else:
                state.searches.append(search)
                search.run()
            if not search.awaits_second_epoch and job.is_cache_unproven:
                job.stop_caching()
            job.wait(0)
            self._count_saving(job)
            state.is_searching = False
            if state.kept and not search.best():
                self._say(f"{' '.join(state.kept.setup.labels)} is off again: it no longer gains")
            self._keep(search.best())
            job.train_on()
            has_changed = self._await_change(job, search, rest_s)
            self._count_saving(job)
            if has_changed:
                search, rest_s = search.anew(), min(2 * rest_s, LONGEST_REST_S)

    def _note_result(self, trial: Trial | None) -> None:
        state, job = self._state, self._job
        assert job is not None
        search, kept = state.searches[-1], state.kept
        if trial is None:  # The plain job has just been diagnosed.
            self._counted = job.progress.steps, job.progress.stepping_s
            report = search.tally.examined[0].report
            offer = result.gain_by_numerics(report, self._policy, is_whole_run=False)
            if offer and len(state.searches) == 1:
                self._say(offer)
            if len(state.searches) == 1 and (store := job.progress.cache.store):
                state.has_filled_early = store.tally.entries > 0
            self._begin_filling(job, search)
        elif (best := search.best()) and best.entry and trial is best.trial and best is not kept:
            if not (kept and kept.setup.fixes == best.setup.fixes):
                gain = best.gain.speedup / (best.parent.gain.speedup if best.parent else 1)
                cause = f", for {best.rule}" if best.rule else ""
                self._say(f"{' '.join(best.entry.change.labels)} is on: {gain:.2f}× as fast{cause}")
            self._keep(best)
        elif kept and (trial is kept.trial or search.tally.runner.why_given_up(kept.setup)):
            self._keep(best)

    def _begin_filling(self, job: OnlineJob, search: Search) -> bool:
        """Start the cache if it is called for, and the job will meet its examples again."""
        if job.caches or not job.can_cache:
            return False
        first, epochs = search.tally.examined[0], search.tally.epochs
        labels = [each for finding in first.report.findings for each in finding.fixes]
        # A job that has begun a second epoch is likely to run a third.
        so_far = 1 + (job.progress.steps > (first.diagnosis.epoch_steps or math.inf))
        job.caches = CACHE in labels and (epochs or so_far) >= caching.FEWEST_EPOCHS
        if job.caches:
            self._say(f"{CACHE} is filling, and is judged in the next epoch")
        elif store := job.progress.cache.store:
            job.stop_caching(may_resume=not store.tally.entries or (CACHE in labels and not epochs))
        return job.caches

    def _keep(self, best: Baseline | None) -> None:
        assert self._job is not None
        self._state.kept, self._job.kept = best, best.setup.fixes if best else {}

    def _count_saving(self, job: OnlineJob) -> None:
        """Add to the saving how much longer the plain job would have taken for the latest steps."""
        state, now = self._state, (job.progress.steps, job.progress.stepping_s)
        steps, took_s = now[0] - self._counted[0], now[1] - self._counted[1]
        self._counted, search = now, state.searches[-1]
        if not search.tally.examined:
            return
        first, best = search.tally.examined[0], search.best()
        speedup = gain_with_pauses(best, Pauses(), first.diagnosis).speedup
        plain_step_s = best.entry.step_s * speedup if best and best.entry else first.rhythm.step_s
        plain_s = steps * plain_step_s if state.is_searching else took_s * speedup
        state.saved_s += plain_s - took_s

    def _await_change(self, job: OnlineJob, search: Search, rest_s: float) -> bool:
        """Return True once the pace changes or a fix gives up, or False once the cache has hits."""
        progress, until_s, kept = job.progress, time.monotonic() + rest_s, search.best()
        usual_s, unusual = search.latest().rhythm.step_s, 0
        while unusual < TIMES_SEEN or time.monotonic() < until_s:
            steps, stepping_s, began_s = progress.steps, progress.stepping_s, time.monotonic()
            while progress.steps < steps + PACE_STEPS or time.monotonic() < began_s + PACE_S:
                job.wait(CACHE_POLL_S if job.is_cache_unproven else PACE_POLL_S)
                if job.caches and search.awaits_second_epoch and job.has_warm_cache:
                    return False
            if self._begin_filling(job, search):
                job.train_on()
            if kept and search.tally.runner.why_given_up(kept.setup):
                self._count_saving(job)
                search.withdraw_what_gave_up()
                return True
            step_s = (progress.stepping_s - stepping_s) / (progress.steps - steps)
            unusual = 0 if usual_s / NEW_PACE < step_s < usual_s * NEW_PACE else unusual + 1
        return True
