"""Starts and stops torch's profiler so that the job sees and keeps nothing of it."""

import contextlib
import ctypes
import gc
import os
import threading
import warnings
from typing import Any, Dict, Iterator, Optional, Tuple

import torch

from ...core.hooks import Hooks
from ...core.window import Window
from . import private_names

# Before this version of CUDA, CUPTI crashes if it is attached again beside CUDA graphs.
SAFE_TEARDOWN_CUDA = (12, 6)


def cuda_version() -> Tuple[int, ...]:
    return tuple(map(int, (torch.version.cuda or "0").split(".")[:2]))


def hangs_with_graphs() -> bool:
    """Whether profiling CUDA graphs can hang the job, as under CUDA 11."""
    return (1,) < cuda_version() < (12,)


def config_for_all_threads() -> Any:
    """Return the setting for a profiler of all threads, which any can stop, if torch has it."""
    with contextlib.suppress(AttributeError, TypeError):
        config: Any = torch._C._profiler._ExperimentalConfig
        return config(profile_all_threads=True)
    return None


class Profiler:
    def __init__(self, hooks: Hooks, window: Window) -> None:
        self._hooks, self._window = hooks, window
        self._session: Any = None
        self._running = self._is_starting = self._may_have_left_ranges = False
        self.lingers = False  # Whether CUPTI has stayed attached.

    def install(self) -> None:
        """Hook the start of the job's own profilers. One that is warming up cannot be detected."""
        private_names.require("window")
        profiler = torch.autograd.profiler
        for owner, name in (
            (profiler.profile, "_prepare_trace"),
            (profiler.emit_nvtx, "__enter__"),
            (getattr(profiler, "emit_itt", None), "__enter__"),
            (torch.autograd.profiler_legacy.profile, "__enter__"),
        ):
            if owner is not None:
                self._hooks.patch("window", owner, name, self._yield_to_job)

    def _yield_to_job(self, *_call: Any) -> None:
        self._window.yield_to_job()
        if self._may_have_left_ranges:
            self._may_have_left_ranges = False
            _end_open_ranges()
        if not self._is_starting:
            _set_default("TEARDOWN_CUPTI", None)

    def can_stop_here(self) -> bool:
        """Whether this thread can stop the profiler without crashing its export."""
        return self._of_all_threads or threading.get_ident() == self._thread

    def start(self, gpu: Optional[int]) -> None:
        self._gpu = gpu
        self._thread = threading.get_ident()
        on_main_thread = threading.current_thread() is threading.main_thread()
        options: Dict[str, Any] = {"use_kineto": True, "record_shapes": True}
        if gpu is not None:
            modern = torch.__version__ >= (2, 4)  # type: ignore[operator]
            options.update({"use_device": "cuda"} if modern else {"use_cuda": True})
        if not on_main_thread and config_for_all_threads():
            options["experimental_config"] = config_for_all_threads()
        self._of_all_threads = "experimental_config" in options
        self._session = torch.autograd.profiler.profile(**options)
        # Kineto reports an error, wrongly, when its first use is on another thread.
        quiet = contextlib.ExitStack() if on_main_thread else _c_stderr_discarded()
        self._is_starting = True
        _set_default("KINETO_LOG_LEVEL", "6")
        try:
            with self._on_its_gpu(), quiet:
                self._session.__enter__()
        finally:
            self._is_starting = False
            _set_default("KINETO_LOG_LEVEL", None)
        self._running = True

    def stop(self, folder: str, keeps_running: bool) -> None:
        """Stop, export the trace, and tear CUPTI down if that is safe, since it slows launches."""
        self._running, self._may_have_left_ranges = False, True
        # A profiler that starts during the teardown records no kernels.
        tears_down = (
            keeps_running and self._gpu is not None and cuda_version() >= SAFE_TEARDOWN_CUDA
        )
        self.lingers = self._gpu is not None and not tears_down
        with warnings.catch_warnings(), self._on_its_gpu():
            warnings.simplefilter("ignore")
            # It stays set, since Kineto reads it again on the thread that does the teardown.
            if self._gpu is not None:
                _set_default("TEARDOWN_CUPTI", "1" if tears_down else "0")
            self._session.__exit__(None, None, None)
            self._session.export_chrome_trace(os.fsencode(folder) + b"/kineto.json")

    def reset(self) -> None:
        """Keep the parent's profiler from aborting a forked child.

        Kineto's destructor joins a thread of the parent's.
        So once Python has ended, the child flushes C's streams and exits before the destructors.
        """
        libc = ctypes.CDLL(None)
        if self._session is not None and hasattr(libc, "on_exit"):
            libc.on_exit(libc._exit, None)
            libc.on_exit(libc.fcloseall, None)
        if self._running:
            torch.autograd._enable_record_function(False)  # type: ignore[attr-defined]

    def _on_its_gpu(self) -> Any:
        """Make the job's GPU the current one, which is the one that the profiler synchronises."""
        return contextlib.ExitStack() if self._gpu is None else torch.cuda.device(self._gpu)


def _end_open_ranges() -> None:
    """End the job's `record_function` ranges while no profiler runs. Their own end is then void.

    One that began under a profiler and ends under the next writes to memory that has been freed.
    """
    kind = torch.autograd.profiler.record_function
    for each in gc.get_objects():
        if issubclass(type(each), kind) and getattr(each, "record", None) is not None:
            kind.__exit__(each, None, None, None)


def _set_default(name: str, value: Optional[str]) -> None:
    """Set or unset a variable that the job has not set. Only compiled code sees it."""
    if name not in os.environ:
        os.unsetenv(name) if value is None else os.putenv(name, value)


@contextlib.contextmanager
def _c_stderr_discarded() -> Iterator[None]:
    """Discard what C's stdio prints to stderr meanwhile. Python's own stream is not touched."""
    libc = ctypes.CDLL(None)
    libc.fmemopen.restype = ctypes.c_void_p
    sink = ctypes.c_void_p(libc.fmemopen(None, ctypes.c_size_t(4096), b"w"))
    if not (sink.value and hasattr(libc, "gnu_get_libc_version")):
        yield
        return
    stream = ctypes.c_void_p.in_dll(libc, "stderr")
    real, stream.value = stream.value, sink.value
    try:
        yield
    finally:
        stream.value = real  # The sink stays open, since another thread may be printing to it.
