"""Watches training in this very process, for where there is no command to wrap."""

import html
import os
import sys
import tempfile
import threading
from pathlib import Path
from typing import Any

from whyidle import api, reports
from whyidle.collect.sensors import Sensors
from whyidle.collect.system import require_linux
from whyidle.model.errors import InputError
from whyidle.model.recording import Recording
from whyidle.model.report import Report
from whyidle.probe.probe import Probe
from whyidle.readers import live, storage
from whyidle.reports import screen

SAMPLE_EVERY_S = 0.5
FRAME_HEIGHT_PX = 760

_one_at_a_time = threading.Lock()


class Run:
    """What `watch` gives. Its `report` is there once the block has ended."""

    def __init__(self, light: bool, show: bool) -> None:
        self._light, self._show = light, show
        self._result: tuple[Recording, Report, reports.GetDetail] | None = None
        self._ended = threading.Event()

    def __enter__(self) -> "Run":
        require_linux("watch")
        if not _one_at_a_time.acquire(blocking=False):
            raise InputError("whyidle is watching this process already.")
        try:
            self._folder = tempfile.TemporaryDirectory(
                prefix="whyidle-", ignore_cleanup_errors=True
            )
            self._sensors = Sensors(os.getpid(), [])
        except BaseException:
            _one_at_a_time.release()
            raise
        self._ended.clear()
        self._sampler = threading.Thread(target=self._sample, name="whyidle", daemon=True)
        self._sampler.start()
        self._probe = Probe(self._folder.name, None, self._light)
        self._probe.install()
        return self

    def _sample(self) -> None:
        while not self._ended.wait(SAMPLE_EVERY_S):
            self._sensors.host.sample()

    def __exit__(self, error_kind: object, *_error: object) -> None:
        try:
            with self._folder as folder, self._sensors:
                self._probe.remove()
                self._ended.set()
                self._sampler.join()
                self._sensors.host.sample()
                Path(folder, "python-{}.{}".format(*sys.version_info)).touch()
                recording = live.read(Path(folder), self._sensors.job())
            self._result = (recording, *api.diagnose_in_detail(recording))
            if self._show:
                self._display()
        except Exception as error:  # It must not take the place of the block's own outcome.
            print(f"whyidle: no report: {error!r}", file=sys.stderr)
        finally:
            _one_at_a_time.release()

    def _finished(self) -> tuple[Recording, Report, reports.GetDetail]:
        if self._result is None:
            raise InputError("There is no report until the with block has ended.")
        return self._result

    @property
    def report(self) -> Report:
        return self._finished()[1]

    def write(self, path: str | os.PathLike[str]) -> None:
        """Write the report as .html, .md or .json."""
        Path(path).write_bytes(reports.format_for(Path(path))(*self._finished()[1:]))

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Keep the recording in a new file there, for `explain` and `compare`."""
        Path(folder).mkdir(parents=True, exist_ok=True)
        return storage.save(self._finished()[0], Path(folder))

    def _repr_mimebundle_(self, **_options: Any) -> dict[str, str]:
        if self._result is None:
            return {"text/plain": "whyidle is still watching."}
        page = reports.format_for(Path("report.html"))(*self._result[1:]).decode()
        # In a frame, so that neither the page's styles nor its scripts reach the notebook.
        frame = (
            f'<iframe title="whyidle report" sandbox="allow-scripts" srcdoc="{html.escape(page)}" '
            f'style="width: 100%; height: {FRAME_HEIGHT_PX}px; border: 0"></iframe>'
        )
        return {"text/plain": screen.plain_text(self.report), "text/html": frame}

    def _display(self) -> None:
        ipython = sys.modules.get("IPython")
        if ipython is not None and ipython.get_ipython() is not None:
            ipython.display.display(self)
        else:
            screen.show(self.report, on_stderr=True)


def watch(*, light: bool = False, show: bool = True) -> Run:
    """`with whyidle.watch() as run:` diagnoses its block, and leaves no hook behind.

    `light` opens no profiler window. `show` displays the report, however the block ends.
    """
    return Run(light, show)


def load_ipython_extension(shell: Any) -> None:
    """`%load_ext whyidle` gives the cell magic `%%whyidle [--light] [-o FILE]`."""
    from IPython.core import magic_arguments
    from IPython.core.error import UsageError

    parser = magic_arguments.MagicArgumentParser(prog="%%whyidle")
    parser.add_argument("--light", action="store_true")
    parser.add_argument(
        "-o", "--output", action="append", default=[], type=lambda name: Path(name.strip("'\""))
    )

    def whyidle(line: str, cell: str) -> None:
        """Run the cell, and say where its training's time goes. Options: --light, -o FILE."""
        options = parser.parse_argstring(line)
        try:
            for path in options.output:
                reports.format_for(path)
        except InputError as error:
            raise UsageError(str(error)) from None
        source = shell.transform_cell(cell)
        code = compile(source, shell.compile.cache(source), "exec")
        with watch(light=options.light) as run:
            exec(code, shell.user_global_ns, shell.user_ns)
        for path in options.output:
            run.write(path)

    shell.register_magic_function(whyidle, "cell")
