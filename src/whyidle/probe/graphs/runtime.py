from typing import Any, Dict, List, Optional, Tuple

from ..watch import Counts

Args = Tuple[Any, ...]


class Runtime:
    """What the loop asks of TensorFlow or JAX."""

    # When the device was last seen working on the latest call's results.
    busy_until_ns = 0

    def settings(self) -> Dict[str, Any]:
        raise NotImplementedError

    def count(self, function: Any, args: Args, result: Any, steps: int) -> Counts:
        """The batches among a compiled function's arguments."""
        raise NotImplementedError

    def leaves(self, value: Any) -> List[Any]:
        raise NotImplementedError

    def note_result(self, result: Any) -> None:
        """The device may still be computing this."""

    def is_busy(self) -> bool:
        return False

    def drain(self) -> None:
        """Wait for the device."""

    def peak_bytes(self) -> Optional[int]:
        """Of the GPU, if there is one."""
        return None

    def start_profiler(self, folder: str) -> None:
        raise NotImplementedError

    def stop_profiler(self, folder: str) -> None:
        raise NotImplementedError
