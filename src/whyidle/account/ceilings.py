"""How much faster a device would be without some of its lost time."""

from functools import cached_property

from whyidle.account.replay import Removal, Replay
from whyidle.account.result import Account
from whyidle.model.cause import WORKING, Cause
from whyidle.model.columns import ABSENT

LARGEST_SHARE = 0.999
LEAST_LAUNCHED = 0.5
HOST_CAUSES = tuple(set(Cause) - {*WORKING, Cause.QUEUED})
# In a live run these are known from every step, which the window's few would misjudge.
TIMED_CAUSES = (
    Cause.INPUT,
    Cause.COMPILE,
    Cause.CHECKPOINT,
    Cause.EVALUATION,
    Cause.ROLLOUT,
    Cause.LOGGING,
    Cause.GC,
)
SLOWED_BY_PROFILER = (Cause.DISPATCH, Cause.PYTHON)
HOST_SPEEDS = (1.0, 0.8, 0.6, 0.45, 0.3)


def speedup_without(share: float) -> float:
    """Where no other work hides that share of the time."""
    return 1 / (1 - min(share, LARGEST_SHARE))


class Ceilings:
    """By replay where a GPU's launches were recorded. Elsewhere times simply add up."""

    def __init__(self, account: Account) -> None:
        assert account.ledger is not None
        self._account, self._ledger = account, account.ledger
        self._timed = TIMED_CAUSES if account.process.run else ()
        self._shares: dict[tuple[float, float], float] = {(1, 1): 1}

    @cached_property
    def _replay(self) -> Replay | None:
        account, timeline = self._account, self._account.process.timeline
        work, host = account.profile.work, account.profile.host_track
        if (
            timeline is None
            or host is None
            or work is None
            or account.profile.doubts
            or not len(work)
        ):
            return None
        return (
            Replay(timeline, work, host)
            if (work.launch != ABSENT).mean() >= LEAST_LAUNCHED
            else None
        )

    @cached_property
    def _baseline(self) -> tuple[float, float]:
        """How much of the profiled host's time an unprofiled one takes, and the span with that."""
        assert self._replay is not None
        if not self._timed:
            return 1, self.recorded_ns
        unprofiled_ns = (
            self._account.profile.steps
            * self._ledger.span_ns
            * (1 - self._ledger.share(*self._timed))
        )
        spans_ns = {
            speed: self._replay.run(self._with_speed({}, speed)).span_ns for speed in HOST_SPEEDS
        }
        return min(spans_ns.items(), key=lambda item: abs(item[1] - unprofiled_ns))

    @property
    def recorded_ns(self) -> float:
        work = self._account.profile.work
        assert work is not None
        return float(work.end_ns.max() - work.start_ns[0])

    def _with_speed(self, removal: Removal, speed: float) -> Removal:
        slowed = {cause: 1 - speed * (1 - removal.get(cause, 0)) for cause in SLOWED_BY_PROFILER}
        return {**removal, **slowed, **dict.fromkeys(self._timed, 1.0)}

    def speedup(self, shares: dict[Cause, float]) -> float:
        """Without these shares of the ledger."""
        saved = sum(shares.values())
        if self._replay is not None and shares.keys() - set(self._timed):
            removal = {
                c: min(share / max(self._ledger.share(c), 1e-9), 1) for c, share in shares.items()
            }
            if Cause.QUEUED in removal:  # The dispatch that the latency hides goes with it.
                removal[Cause.DISPATCH] = max(removal.get(Cause.DISPATCH, 0), removal[Cause.QUEUED])
            speed, before_ns = self._baseline
            after_ns = self._replay.run(self._with_speed(removal, speed)).span_ns
            saved = sum(shares.get(cause, 0) for cause in self._timed)
            saved += (1 - self._ledger.share(*self._timed)) * max(
                1 - after_ns / max(before_ns, 1), 0
            )
        return speedup_without(saved)

    @property
    def can_replay(self) -> bool:
        return self._replay is not None

    def replayed_share(self, gpu_speed: float, host_speed: float) -> float:
        """Return the replay's length at these speeds, as a share of its length as it was."""
        assert self._replay is not None
        speed, before_ns = self._baseline
        removal = dict.fromkeys(set(HOST_CAUSES) - {Cause.SYNC}, 1 - 1 / host_speed)
        removal[Cause.COMPUTE] = 1 - 1 / gpu_speed
        if (key := (gpu_speed, host_speed)) not in self._shares:
            self._shares[key] = self._replay.run(self._with_speed(removal, speed)).span_ns / max(
                before_ns, 1
            )
        return self._shares[key]

    def busiest(self, without_latency: bool) -> float | None:
        """The share of the time that the GPU would work if the host took no time at all."""
        if self._replay is None:
            return None
        removal = dict.fromkeys(HOST_CAUSES, 1.0) | {Cause.QUEUED: float(without_latency)}
        outcome = self._replay.run(removal)
        return max(outcome.busy_ns / outcome.span_ns, self._ledger.share(*WORKING))
