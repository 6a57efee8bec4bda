"""What the core asks of a framework's adapter. Only the first three methods have no default."""

from typing import Any, Dict, NamedTuple, Optional

from .clock import now_ns


class WorkerEpoch(NamedTuple):
    """Where a training loader with workers stands. A window must end before they restart."""

    batches: int  # Zero until an epoch has ended.
    position: int
    is_persistent: bool
    queue_depth: int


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
        """Save the profile. With `keeps_running` the job goes on, and starts no profiler."""
        raise NotImplementedError

    def reset(self) -> None:
        """Forget the parent's state, in a forked child."""

    def trace_modules(self, is_on: bool) -> None:
        """Start or stop noting which of the model's modules runs when."""

    def profiler_obstacle(self) -> Optional[str]:
        """Return why no profiler may start now, if none may."""
        return None

    def shortest_window_ns(self) -> int:
        """Return how long the profiler should run, unless it has had all its steps sooner."""
        return 0

    def can_switch_profiler(self) -> bool:
        """Whether the profiler may start or stop at the end of this step."""
        return True

    def can_stop_profiler_here(self) -> bool:
        """Whether the calling thread may stop the profiler."""
        return True

    def worker_epoch(self) -> Optional[WorkerEpoch]:
        return None

    def after_step(self, end_ns: int) -> None:
        """Do what is needed only now and then, such as marking the device's clock."""

    def look_for_batch(self) -> None:
        """Set any hook that is needed to count the next step's samples."""

    def look_for_evaluation(self) -> None:
        """Set any hook that would show an evaluation. Another thread calls this in a late step."""

    def is_busy(self) -> bool:
        """Whether the device is known to be still at work."""
        return False

    def drain(self) -> None:
        """Wait for the device."""

    def finish_steps(self) -> None:
        """Find out when the device finishes the last steps, as the job ends."""
        if self.is_busy():
            self.drain()

    def has_unannounced_update(self) -> bool:
        """Whether the weights have been updated by hand since the last step was counted."""
        return False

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
        """Return the memory that tensors hold on a GPU, or zero if that is not known."""
        return 0

    def memory_use(self) -> Dict[str, Any]:
        """Return the GPU's figures for a block's result, and reset its peak."""
        return {}
