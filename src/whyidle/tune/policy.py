"""What a search may do: `tune` and `run --auto` are one search under two policies."""

from dataclasses import dataclass, field

from whyidle.fixes import FIXES
from whyidle.model.plan import Setup
from whyidle.model.tuning import Risk, riskiest, within


@dataclass(frozen=True)
class Policy:
    allowed: Risk
    # For each --vary: the values of its flags, the baseline's first.
    varied: list[list[dict[str, str]]] = field(default_factory=list)
    # Fixes that the user named, in place of those that findings call for.
    only: list[Setup] = field(default_factory=list)
    # The user's real run has no sandbox, and cannot be kept waiting, rewound or started again.
    is_real_run: bool = False

    def least_risk(self, change: Setup) -> Risk | None:
        """Return the lowest level that a change can prove to have, or None if it is barred."""
        risks = [
            FIXES[name].online_risk(value) if self.is_real_run else FIXES[name].least_risk
            for name, value in change.fixes.items()
        ]
        return None if None in risks else riskiest(*filter(None, risks))

    def allows(self, change: Setup, ceiling: Risk | None = None) -> bool:
        risk = self.least_risk(change)
        return risk is not None and within(risk, ceiling or self.allowed)

    @property
    def fix_names(self) -> list[str]:
        """The fixes whose switches the job needs."""
        return [name for name in FIXES if self.allows(Setup({name: ""}))]
