from pathlib import PurePath

from whyidle.account import places
from whyidle.account.hangs import Hang, Stuck, hang_of
from whyidle.account.machine import mean
from whyidle.model.report import Place
from whyidle.model.stacks import Stacks
from whyidle.readers.known_code import meets_ranks, waits_for_worker
from whyidle.rules.common.rule import Claim, MachineContext, Rule, numbered

LEAST_UTILIZATION = 0.99
MOST_POWER_SHARE = 0.27  # Of the limit. A GPU that holds a context and idles draws about a fifth.
MOST_LINES = 8
SAME_COLLECTIVES = (
    "Every rank must make the same collective calls, in the same order. Look for one under a "
    "condition, or for ranks with different numbers of batches."
)
IN_A_WORKER = (
    "A lock or connection that was open when the worker was forked is the usual cause. Try "
    'multiprocessing_context="spawn", or no workers.'
)


def check(context: MachineContext) -> Claim | None:
    machine = context.recording.machine
    if machine is not None:
        return _from_text(context)
    hang = hang_of(context.recording, context.views)
    return _from_stacks(hang, context.recording.stacks) if hang else None


def _from_text(context: MachineContext) -> Claim | None:
    idling = [
        view
        for view in context.views
        if (view.utilization or 0) >= LEAST_UTILIZATION
        and 0
        < (mean(view.samples.power_w) or 0)
        <= MOST_POWER_SHARE * (view.gpu.power_limit_w or 0)
    ]
    if not idling:
        return None
    power_w, limit_w = mean(idling[0].samples.power_w), idling[0].gpu.power_limit_w
    return Claim(
        f"{numbered(idling)}: 100% busy at {power_w:.0f} of {limit_w} W, which is near idle power. "
        "That suggests a hang, or waiting in a collective. Tiny kernels can look the same.",
        ["If steps have stopped, whyidle attach PID shows where each rank is stuck."],
        [],
        {"power_w": power_w, "power_limit_w": limit_w},
        devices=[view.id for view in idling],
        summary="The GPU may be waiting, not working",
    )


def _from_stacks(hang: Hang, stacks: Stacks) -> Claim:
    names = {each.process.pid: _name(each, hang) for each in hang.ranks}
    groups: dict[tuple[str, str], list[str]] = {}
    where: list[Place] = []
    # What the others wait for comes first.
    for each in hang.workers + sorted(hang.ranks, key=lambda each: _wait(each, stacks, hang) or ""):
        found = [] if each.stack is None else places.heaviest(stacks, {each.stack: 1})
        named = {(place.file, place.line) for place in where}
        where += [place for place in found if (place.file, place.line) not in named]
        own = (
            [] if each.stack is None else [n for n in stacks.walk(each.stack) if n.origin == "user"]
        )
        line = "".join(f" at {PurePath(n.file).name}:{n.line}" for n in (own or found)[:1])
        name = names.get(each.process.pid, "a loader worker")
        if each.process.worker_of in names and len(names) > 1:
            name += f" of {names[each.process.worker_of]}"
        groups.setdefault((_wait(each, stacks, hang) or "is stuck", line), []).append(name)
    said = [f"{_listed(who)} {doing}{line}" for (doing, line), who in groups.items()]
    waiting = [doing for doing, _ in groups if doing.startswith("waits for the other")]
    advice = "Look at what that line waits for: a lock, a queue, a connection or a file."
    if hang.workers:
        advice = IN_A_WORKER
    elif len(waiting) == len(groups):
        advice = SAME_COLLECTIVES
    elif any(each.stack is None for each in hang.ranks):
        advice = "Look in the log of the rank that has ended. " + SAME_COLLECTIVES
    message = "; ".join(said[:MOST_LINES])
    return Claim(
        f"{message[0].upper()}{message[1:]}.",
        [advice],
        where[: 2 * MOST_LINES],
        {"still_s": round(hang.seconds), "ranks": len(hang.ranks), "workers": len(hang.workers)},
        summary=f"The job hangs: nothing has moved for {hang.seconds:.0f} s",
        ranks=[each.process.rank for each in hang.ranks if each.process.rank is not None],
    )


def _name(stuck: Stuck, hang: Hang) -> str:
    if len(hang.ranks) == 1 and not stuck.process.rank:
        return "the main process"
    return (
        f"process {stuck.process.pid}"
        if stuck.process.rank is None
        else f"rank {stuck.process.rank}"
    )


def _wait(stuck: Stuck, stacks: Stacks, hang: Hang) -> str | None:
    if stuck.stack is None:
        return "has ended, or gives no sign of life"
    frames = stacks.walk(stuck.stack)
    inner = frames[: len(frames) - len(stacks.nodes(stacks.site(stuck.stack)))]
    if any(map(waits_for_worker, frames)):
        return "waits for a loader worker"
    calls = [
        each.function for each in inner[::-1] if meets_ranks(each) and each.function != "wrapper"
    ]
    if len(hang.ranks) > 1:
        calls += [each.function for each in inner if each.function == "backward"]
    return f"waits for the other ranks in {calls[0]}()" if calls else None


def _listed(names: list[str]) -> str:
    return names[0] + f", like {len(names) - 1} more," * (len(names) > 1)


RULE = Rule(
    "hang",
    "The job hangs",
    problem="No step ends, and nothing moves.",
    evidence="No step and no call of the model for 20 s, or far longer than any pause so far; the "
    "same stack all the while in every rank and worker; and idle cores, or ranks that spin "
    "beside a GPU at 100%. In pasted text it is only a suspicion: 100% busy at near idle power.",
    remedy="It depends on where each rank and worker is stuck, which the finding says. whyidle "
    "never stops the job.",
    check_machine=check,
    comes_first=True,
)
