"""Starts whyidle and Python jobs by forking a process that has imported a framework already.

Importing one takes most of a short test's time. These are real processes, and the job is
whyidle's child; only its `exec` is missing, so the probe meets a framework that is there already.
A job that succeeds runs its exit handlers, but Python's teardown only if WHOLE_EXIT is set.
`pytest --cold` starts everything afresh instead.
"""

import contextlib
import json
import os
import py_compile
import select
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

IMPORTS = {
    "tensorflow": "import tensorflow, keras",
    "jax": "import jax, optax",
    "torch": "import torch, torch._dynamo",
    "nothing": "",
}
# The loader or an import reads these once.
READ_AT_START = ("LD_LIBRARY_PATH",)
SERVER = r"""
import atexit, gc, json, os, subprocess, sys, tempfile, types
import whyidle.api, whyidle.cli.app, whyidle.reports.html, whyidle.tune.session
from whyidle.collect import launcher

given, usual_path = dict(os.environ), sys.path[1:]
atexit.register(gc.freeze)  # Or the last collections would copy all of the server's memory.
sys.modules["triton"] = None  # At exit it would report the frozen objects as leaks.
exec(sys.argv[1])
set_by_imports = dict(os.environ.items() - given.items())
while line := sys.stdin.readline():
    order = json.loads(line)
    if not (pid := os.fork()):
        break
    print(pid, flush=True)
    print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
else:
    os._exit(0)

os.setsid()
os.chdir(order["folder"])
for number, name in enumerate([os.devnull, *order["streams"]]):
    os.dup2(opened := os.open(name, os.O_RDWR | os.O_APPEND), number)
    os.close(opened)
tempfile.tempdir, command, variables = None, order["job"], order["variables"]
os.environ.clear()
if order["whyidle"] is not None:
    os.environ.update(variables)
    from_whyidle, to_job = os.pipe()
    if not command or (job := os.fork()):

        class Forked(subprocess.Popen):
            def _execute_child(self, *arguments):
                os.write(to_job, json.dumps(arguments[6]).encode() + b"\n")
                self.pid, self._child_created = job, True

        if command:
            launcher._start = lambda command, variables: Forked(command, env=variables)
        sys.argv[1:] = order["whyidle"]
        try:
            whyidle.cli.app.main()
        except SystemExit as end:
            sys.stdout.flush()
            os._exit(end.code or 0)
    os.close(to_job)
    with open(from_whyidle) as pipe:
        variables = json.loads(pipe.readline() or os._exit(0))

os.environ.update(set_by_imports | variables)
sys.argv, sys.path[:] = command, [*variables["PYTHONPATH"].split(os.pathsep), *usual_path]
if variables.get("KERAS_BACKEND", "tensorflow") != "tensorflow":
    sys.modules["tensorflow"] = None  # Keras would spend seconds importing it.
if "WHYIDLE_JOURNAL" in variables:
    sys.modules.pop("sitecustomize", None)
    import sitecustomize
ours, main = sys.modules["__main__"], types.ModuleType("__main__")
sys.modules["__main__"], main.__file__ = main, os.path.abspath(command[0])
sys.path.insert(0, os.path.dirname(main.__file__))
with open(main.__file__, "rb") as source:
    code = compile(source.read(), main.__file__, "exec")
exec(code, vars(main))
if not os.environ.get("WHOLE_EXIT"):  # Taking a framework apart takes longer than most jobs.
    import threading
    threading._shutdown()
    atexit._run_exitfuncs()
    vars(main).clear()
    sys.stdout.flush()
    os._exit(0)
"""


class Server:
    """Runs one command at a time."""

    is_busy = False

    def __init__(self, framework, variables):
        variables = {name: text for name, text in variables.items() if name != "PYTHONPATH"}
        if "PYTHONPATH" in os.environ:
            variables["PYTHONPATH"] = os.environ["PYTHONPATH"]
        variables.pop("TMPDIR", None)
        variables.pop("KERAS_BACKEND", None)
        self.folder = tempfile.TemporaryDirectory(prefix="preloaded-")
        self.streams = [Path(self.folder.name, name) for name in ("stdout", "stderr")]
        source = Path(self.folder.name, "server.py")
        source.write_text(SERVER)
        # Under such a name, reports take the server's frame for the standard library's.
        compiled = py_compile.compile(source, f"{source}c", "<frozen preloaded>")
        command = [sys.executable, compiled, IMPORTS[framework]]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        self.process = subprocess.Popen(command, env=variables, cwd=self.folder.name, **pipes)

    @contextlib.contextmanager
    def running(self, folder, variables, whyidle, job):
        """Gives the process's id. If it has not ended by the end of the block, it is killed."""
        for stream in self.streams:
            stream.unlink(missing_ok=True)
            stream.touch()
        order = {"folder": folder, "variables": variables, "streams": self.streams}
        line = json.dumps(order | {"whyidle": whyidle, "job": job}, default=str)
        self.process.stdin.write(line.encode() + b"\n")
        pid = int(self.process.stdout.readline())
        self.is_busy = True
        try:
            yield pid
        finally:
            self.is_busy = False
            if not self.has_ended(0):
                os.killpg(pid, signal.SIGKILL)
            self.exit_code = int(self.process.stdout.readline())

    def has_ended(self, within_s):
        return bool(select.select([self.process.stdout], [], [], within_s)[0])

    def run(self, *order, timeout):
        with self.running(*order):
            assert self.has_ended(timeout), f"it ran for over {timeout} s"
        return self.exit_code, *(each.read_text(errors="replace") for each in self.streams)

    def close(self):
        self.process.communicate()
        self.folder.cleanup()


class Trial:
    """In the place of an unprotected trial's supervisor."""

    def __init__(self, command, variables):
        self.server = server_for(framework_of(Path(command[1]), variables), variables)
        self.returncode = None
        self.running = self.server.running(os.getcwd(), variables, None, command[1:])
        self.pid = self.running.__enter__()

    def poll(self):
        if self.returncode is None and self.server.has_ended(0):
            self.communicate()
        return self.returncode

    def communicate(self):
        if self.returncode is None:
            self.running.__exit__(None, None, None)
            self.returncode = self.server.exit_code
        return b"", None


servers = {}


def server_for(framework, variables):
    key = (framework, *map(variables.get, READ_AT_START))
    while key in servers and servers[key].is_busy:  # As when two trials take turns.
        key += ("another",)
    if key not in servers:
        servers[key] = Server(framework, variables)
    return servers[key]


def framework_of(script, variables):
    """By the script's own text; the helpers in jobs/ are named after theirs."""
    text = script.read_text()
    if "keras" in text or "tensorflow" in text:
        return variables.get("KERAS_BACKEND", "tensorflow")
    return "jax" if "jax" in text else "torch" if "torch" in text or "common" in text else "nothing"
