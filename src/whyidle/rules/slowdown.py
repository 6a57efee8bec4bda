import numpy as np

from whyidle.account.drift import PARTS, rises
from whyidle.account.result import Drift
from whyidle.account.steps import in_steps
from whyidle.model.cause import Cause
from whyidle.model.recording import Phase, Run
from whyidle.rules.common.rule import Claim, DeviceContext, Rule

LEAST_GROWTH_BYTES = 2**29
OF_TRAINING = [Cause.UNEXPLAINED, Cause.DISPATCH, Cause.PYTHON, Cause.COMPUTE]
BOUNDED = "Keep a running total or the latest few values, in place of all of them."
DETACHED = "Look for a list that keeps each step's loss or outputs. Keep .item() or .detach()."


def check(context: DeviceContext) -> Claim | None:
    run = context.run
    if run is None or context.account.steady is None:
        return None
    drift = context.account.drift
    if drift and drift.lines and context.loses_real_time(drift.last_share):
        return _of_time(context, drift)
    if drift:
        context.notes.append(f"{_rise(drift)} The stack samples single out no line.")
    return _of_memory(context, run)


def _rise(drift: Drift) -> str:
    return (
        f"A step took {drift.first_ns / 1e6:,.1f} ms at first, and takes "
        f"{drift.last_ns / 1e6:,.1f} ms after {drift.steps:,} steps."
    )


def _of_time(context: DeviceContext, drift: Drift) -> Claim:
    takes: dict[Cause, float] = {}
    for cause in [drift.cause] if drift.cause else OF_TRAINING:
        if (share := min(context.share(cause), drift.share - sum(takes.values()))) > 0:
            takes[cause] = share
    return Claim(
        f"{_rise(drift)} This line takes {sum(takes.values()):.0%} of the run, and "
        f"{drift.last_share:.0%} by its end.",
        [BOUNDED if drift.cause else DETACHED],
        context.where(drift.lines),
        {
            "first_step_ms": round(drift.first_ns / 1e6, 2),
            "last_step_ms": round(drift.last_ns / 1e6, 2),
            "share_at_end": round(drift.last_share, 3),
        },
        takes,
        curable_share=drift.last_share,
    )


def _of_memory(context: DeviceContext, run: Run) -> Claim | None:
    steady = context.account.steady
    assert steady is not None
    # A profiler window takes memory too.
    after_ns = run.steps.end_ns[run.steps.phase == Phase.RECOVERING][-1:].sum()
    memory = run.memory and run.memory.take(
        in_steps(run.steps, steady, run.memory.at_ns) & (run.memory.at_ns > after_ns)
    )
    if memory is None or len(memory) < PARTS:
        return None
    for place, column in (("GPU", memory.device_bytes), ("host", memory.host_bytes)):
        least = np.array([each.min() for each in np.array_split(column, PARTS)], float)
        grown = int(least[-1] - least[0])
        if grown >= LEAST_GROWTH_BYTES and rises(least) and (np.diff(least) > grown / 30).all():
            per_minute = (
                60e9 * grown / int(memory.at_ns[-1] - memory.at_ns[0]) * PARTS / (PARTS - 1)
            )
            return Claim(
                f"The job's {place} memory rises all through the run, by {per_minute / 2**30:.1f} "
                "GiB a minute. Unless that is a cache that fills, it will run out.",
                [DETACHED],
                [],
                {"memory": place, "grown_bytes": grown},
                summary=f"The job's {place} memory keeps growing",
            )
    return None


RULE = Rule(
    "slowdown",
    "running a line whose cost keeps growing",
    problem="Steps take longer, or memory rises, as the run goes on, with the same batches.",
    evidence="Step time rises by 30% or more, bit by bit, over a second of steps or more, and "
    "stack samples show a line that takes a growing share of it. Waits for a core are evened out "
    "first, if need be. The ceiling is for the pace at the run's end. Or memory rises in every "
    "eighth of the run, by 512 MiB in all.",
    remedy="Stop the line from going over all earlier steps, and keep no tensors that have a "
    "graph.",
    check=check,
)
