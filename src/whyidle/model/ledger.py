from typing import Literal

import msgspec

from whyidle.model.cause import Cause


class Ledger(msgspec.Struct, frozen=True):
    """One device's steady state, split into causes that sum to the span."""

    span_ns: int
    causes_ns: dict[Cause, int]  # A cause that was not seen is left out.
    per: Literal["step", "trace"]

    def share(self, *causes: Cause) -> float:
        return sum(self.causes_ns.get(cause, 0) for cause in causes) / self.span_ns
