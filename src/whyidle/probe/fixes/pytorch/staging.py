"""Copies to a GPU without waiting, from pinned memory that the job never sees or changes."""

from collections import deque
from typing import Any, Deque, Optional, Tuple

import torch

from ...core.fix import Fix, first_line
from ...core.transparent import wraps

MOST_IN_FLIGHT_BYTES = 256 * 2**20


class StagedCopies(Fix):
    is_safe_online = True

    def install(self) -> None:
        self._in_flight: Deque[Tuple[Any, int]] = deque()
        self._in_flight_bytes = 0
        self._has_staged = False
        self._to = torch.Tensor.to
        for name in ("to", "cuda"):
            setattr(torch.Tensor, name, self._staging(name, getattr(torch.Tensor, name)))

    def _staging(self, name: str, original: Any) -> Any:
        @wraps(original, self.loop.hooks.is_compiling)
        def copy_to(tensor: Any, *args: Any, **kwargs: Any) -> Any:
            is_wanted = self.is_on and type(tensor) is torch.Tensor
            device = self._destination(name, tensor, args, kwargs) if is_wanted else None
            staged = None if device is None else self._pinned(tensor)
            if staged is None:
                return original(tensor, *args, **kwargs)
            copied = self._to(staged, device, non_blocking=True)
            self._limit_lead(copied)
            return copied

        return copy_to

    def _destination(self, name: str, tensor: Any, args: Any, kwargs: Any) -> Any:
        """If this is a plain copy on the default stream. A conversion might move to the GPU."""
        if name == "cuda":
            args = args or [kwargs.get("device")]
            args = ["cuda" if args[0] is None else args[0]]
            kwargs = {key: value for key, value in kwargs.items() if key != "device"}
        try:
            device, dtype, does_not_block, layout = torch._C._nn._parse_to(*args, **kwargs)
        except (TypeError, RuntimeError):
            return None
        if does_not_block and device and (device.type == "cpu" or tensor.is_pinned()):
            return self.give_up("a copy that blocks may be what the job's other copies wait on")
        watch = self.loop.watch
        if (
            not tensor.is_cpu
            or device is None
            or device.type != "cuda"
            or layout
            or dtype not in (None, tensor.dtype)
        ):
            return None
        if not (watch.active and watch.is_training_thread()) or tensor.requires_grad:
            return None
        is_plain = tensor.layout is torch.strided and tensor.is_contiguous()
        if not is_plain or not 0 < tensor.nbytes <= MOST_IN_FLIGHT_BYTES:
            return None
        is_default = torch.cuda.current_stream(device) == torch.cuda.default_stream(device)  # type: ignore[no-untyped-call,unused-ignore]
        return device if is_default and not tensor.is_pinned() else None

    def _pinned(self, tensor: Any) -> Any:
        try:
            return tensor.pin_memory()
        except RuntimeError as error:
            return self.give_up("pinning fails with " + first_line(error))

    def _limit_lead(self, copied: Any) -> None:
        """A host that runs far ahead would otherwise pin a batch for each step of its lead."""
        self._has_staged = True
        self._in_flight.append(
            (torch.cuda.default_stream(copied.device).record_event(), copied.nbytes)
        )
        self._in_flight_bytes += copied.nbytes
        while self._in_flight and (
            self._in_flight_bytes > MOST_IN_FLIGHT_BYTES or self._in_flight[0][0].query()
        ):
            event, size_bytes = self._in_flight.popleft()
            event.synchronize()
            self._in_flight_bytes -= size_bytes

    def after_first_step(self) -> None:
        training = self.loop.runtime.loaders.training
        self.stack = training.built_at if training else self.stack

    def obstacle(self) -> Optional[str]:
        return None if self._has_staged else "the job copies nothing pageable to a GPU"
