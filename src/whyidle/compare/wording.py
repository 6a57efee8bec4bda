"""How a comparison's gain is judged and said."""

import math

from whyidle.model.tuning import Outcome
from whyidle.tune.proof import Gain

NOISY = 1.25  # An interval that reaches this far could hide a real gain.


def outcome_of(gain: Gain) -> Outcome:
    return "faster" if gain.low > 1 else "slower" if gain.high < 1 else "no-difference"


def pace_text(gain: Gain, when: str = "") -> str:
    figures = f"{gain.speedup:.2f}×"
    figures += f" ({gain.low:.2f} to {gain.high:.2f})" * (gain.half_width < math.inf)
    tie = (
        "No difference in speed"
        if gain.high < NOISY * gain.speedup
        else "No proven change in speed"
    )
    opening = {"faster": "Faster", "slower": "Slower"}.get(outcome_of(gain), tie)
    return f"{opening}{when}: {figures}"
