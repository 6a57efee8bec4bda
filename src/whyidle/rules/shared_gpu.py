import re
from collections import Counter

from whyidle.account.machine import GpuView
from whyidle.model.sensors import GpuProcess
from whyidle.rules.common.rule import Claim, MachineContext, Rule, numbered

MOST_NAMED = 4
# The driver lists these among the compute processes on some systems.
_DESKTOP = re.compile(
    r"xorg|xwayland|gnome|kwin|plasma|mutter|chrom|firefox|msedge|electron|\bcode\b|slack|discord"
    r"|nautilus|snapd|mps-server|nvidia-cuda-mps|nxnode|explorer\.exe",
    re.IGNORECASE,
)


def _program(process: GpuProcess) -> str:
    return re.split(r"[/\\]", (process.name or "process").partition(" -")[0])[-1]


def _together(view: GpuView) -> list[GpuProcess]:
    """The most compute processes that were there at one time."""
    listed = [each for each in view.computing if not _DESKTOP.search(_program(each))]
    moments = {each.first_ns for each in listed[-200:]}
    groups = ([p for p in listed if p.first_ns <= at <= p.last_ns] for at in moments)
    return max(groups, key=len, default=[])


def _rivals(view: GpuView, context: MachineContext) -> list[GpuProcess]:
    together = _together(view)
    if view.gpu.mig or len(together) < 2:
        return []
    if any(each.is_job for each in view.computing):
        others = [each for each in together if not each.is_job]
        if others and all(each.was_active is False for each in others):
            context.notes.append(
                f"{numbered([view])} also holds idle processes: {_listed(others)}."
            )
        return [each for each in others if each.was_active is not False]
    # No id matches the job's, as in a container or a paste, so only the number can tell.
    # Each rank of one job may leave a small context on the first GPU.
    most_mib: Counter[int] = Counter()
    for each in (process for other in context.views for process in other.computing):
        most_mib[each.pid] = max(most_mib[each.pid], each.memory_mib or 0)
    own = [each for each in together if (each.memory_mib or 0) >= most_mib[each.pid] / 2]
    return together if len(own) > max(len(view.accounts), 1) else []


def _listed(processes: list[GpuProcess]) -> str:
    named = [
        f"{_program(each)} {each.pid}"
        + (f" with {each.memory_mib:,} MiB" if each.memory_mib else "")
        for each in processes[:MOST_NAMED]
    ]
    return ", ".join(named) + ", and more" * (len(processes) > MOST_NAMED)


def check(context: MachineContext) -> Claim | None:
    shared = [(view, rivals) for view in context.job_views if (rivals := _rivals(view, context))]
    if not shared:
        return None
    view, rivals = shared[0]
    if any(each.is_job for each in view.computing):
        message = f"The job shares {numbered([view])} with {_listed(rivals)}."
    else:
        count = "two" if len(rivals) == 2 else str(len(rivals))
        message = f"{numbered([view])} runs {count} compute processes: {_listed(rivals)}."
    message += f" Also shared: {numbered([each for each, _ in shared[1:]])}." * (len(shared) > 1)
    return Claim(
        f"{message} They take turns, and the utilisation is theirs together.",
        ["If one is not meant to be there, such as an old notebook, end it. Or use a free GPU."],
        [],
        {"pids": ", ".join(str(each.pid) for each in rivals)},
        devices=[each.id for each, _ in shared],
    )


RULE = Rule(
    "shared-gpu",
    "The GPU is shared with another process",
    problem="Another process computes on the job's GPU.",
    evidence="A compute process that is not the job's, unless the driver shows it to be idle. A "
    "desktop is none. Where ids cannot be matched: more compute processes than the job has.",
    remedy="End the other process, or use a free GPU.",
    check_machine=check,
)
