"""Runs the search on a thread beside the launcher, so that it can never hold the job up."""

import contextlib
import threading
import time
from collections.abc import Callable
from pathlib import Path

from whyidle.model.plan import Setup
from whyidle.model.recording import Job, Recording
from whyidle.model.report import Place, Report
from whyidle.model.tuning import AutoRun, Risk
from whyidle.readers import live
from whyidle.tune.job import lines_of_fixes
from whyidle.tune.online.choices import names_allowed
from whyidle.tune.online.job import JobEndedError, OnlineJob, whole_run
from whyidle.tune.online.result import auto_run_of, kept_setup
from whyidle.tune.online.search import OnlineSearch


class OnlineSession:
    def __init__(self, allowed: Risk, say: Callable[[str], None]) -> None:
        self.allowed = allowed
        self.fix_names = names_allowed(allowed)
        self.search: OnlineSearch | None = None
        self._say = say
        self._lines: dict[str, list[Place]] = {}
        self._started_s = time.monotonic()
        self._thread = threading.Thread(target=self._run, daemon=True)

    def follow(self, folder: Path, job_so_far: Callable[[], Job]) -> None:
        if self.search is None:
            job = OnlineJob(folder, job_so_far)
            self.search = OnlineSearch(job, self.allowed, self._say, self._started_s)
            self._thread.start()

    def end(self, folder: Path, job: Job) -> Recording:
        """Gives the whole run. Call this while its journals are still there."""
        self.follow(folder, lambda: job)
        assert self.search is not None
        self.search.job.has_ended.set()
        self._thread.join()
        self.search.job.progress.update()
        self.search.drop_what_gave_up()
        self._lines = lines_of_fixes(self.search.job.progress)
        return live.read(folder, job, whole_run)

    def result(self, whole: Report) -> tuple[AutoRun, Setup]:
        assert self.search is not None
        return auto_run_of(self.search, whole, self._lines), kept_setup(self.search)

    def _run(self) -> None:
        assert self.search is not None
        try:
            self.search.run()
        except JobEndedError:
            pass
        except Exception as error:
            self.search.notes.append(f"--auto stopped looking, on an error of its own: {error!r}")
            with contextlib.suppress(OSError):  # A fix that was on trial must not stay on.
                self.search.job.keep(self.search.kept.setup.fixes)
