"""What the core asks of an adapter. Only the first three have no default."""

from typing import Any, Dict

from .clock import now_ns


class Runtime:
    # With one, steps are timed without ever waiting for the device.
    has_device_clock = False
    busy_until_ns = 0  # Without one: when the device was last seen at work on the latest step.
    # Whether Python starts each operator, so that the window can give operators their lines.
    is_eager = False

    def read_settings(self) -> Dict[str, Any]:
        raise NotImplementedError

    def start_profiler(self, folder: str) -> None:
        raise NotImplementedError

    def stop_profiler(self, folder: str, keeps_running: bool) -> None:
        """`keeps_running` says that the job goes on, and with no profiler of its own."""
        raise NotImplementedError

    def trace_modules(self, is_on: bool) -> None:
        pass

    def profiler_obstacle(self) -> Any:
        """Why no profiler may start now, if so."""

    def shortest_window_ns(self) -> int:
        """Unless it has had its full number of steps by then."""
        return 0

    def can_switch_profiler(self) -> bool:
        """At the end of this step."""
        return True

    def can_stop_profiler_here(self) -> bool:
        return True

    def training_loader(self) -> Any:
        """If it has workers. The window keeps clear of their restarts."""

    def after_step(self, end_ns: int) -> None:
        """Of a step that was watched in detail."""

    def is_busy(self) -> bool:
        return False

    def drain(self) -> None:
        """Wait for the device."""

    def finish_steps(self) -> None:
        """The job is ending."""
        if self.is_busy():
            self.drain()

    def has_unannounced_update(self) -> bool:
        return False

    def enter_fast_path(self) -> bool:
        """Whether it has."""
        return True

    def leave_fast_path(self) -> None:
        pass

    # The rest is for trials.

    def describe_anew(self) -> None:
        """Journal again what is otherwise said only once."""

    def mark_time(self) -> Any:
        self.drain()
        return now_ns()

    def time_since_ns(self, mark: Any) -> int:
        self.drain()
        return int(now_ns() - mark)

    def device_bytes(self) -> int:
        """That tensors hold on a GPU, or zero if that is not known."""
        return 0

    def memory_use(self) -> Dict[str, Any]:
        """On a GPU."""
        return {}


class Trainer:
    """What a trial asks of whatever can change the job's input, and rewind its training."""

    def begin_block(self) -> None:
        """Its fixes have just been switched."""

    def after_call(self) -> None:
        pass

    def begin_timed_steps(self) -> None:
        pass

    def block_facts(self) -> Dict[str, Any]:
        return {}

    def checked_facts(self) -> Dict[str, Any]:
        return {}
