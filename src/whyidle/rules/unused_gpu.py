from whyidle.account.machine import GpuView
from whyidle.rules.common.rule import Claim, MachineContext, Rule, numbered

MOST_IDLE_UTILIZATION = 0.02
LEAST_WORKING_UTILIZATION = 0.10
# With no list of processes, only memory that a framework has plainly claimed counts.
LEAST_CLAIMED_SHARE = 0.25


def _holds_the_jobs_memory(view: GpuView, working: list[GpuView]) -> bool:
    if view.used_by_job is not None:
        return view.used_by_job
    working_pids = {each.pid for other in working for each in other.computing}
    if view.computing or working_pids:
        return any(each.pid in working_pids for each in view.computing)
    return (view.memory_share or 0) >= LEAST_CLAIMED_SHARE


def check(context: MachineContext) -> Claim | None:
    read = [view for view in context.job_views if view.utilization is not None]
    working = [view for view in read if (view.utilization or 0) >= LEAST_WORKING_UTILIZATION]
    idle = [
        view
        for view in read
        if (view.utilization or 0) <= MOST_IDLE_UTILIZATION
        and _holds_the_jobs_memory(view, working)
    ]
    if not working or not idle:
        return None
    verbs = "hold memory and do" if len(idle) > 1 else "holds memory and does"
    works = "work" if len(working) > 1 else "works"
    message = f"{numbered(idle)} {verbs} no work, while {numbered(working)} {works}."
    if len(idle[0].samples) == 1:
        message += " That is one reading: a model that is split across GPUs uses them in turn."
    visible = ",".join(str(view.gpu.index) for view in working)
    return Claim(
        message,
        [
            "To use them all, start one process for each GPU (torchrun), or turn on the trainer's "
            "own option for several GPUs. Then compare samples per second, not steps. The batch "
            "grows with the GPUs, which changes learning.",
            f"To leave them free, set CUDA_DEVICE_ORDER=PCI_BUS_ID CUDA_VISIBLE_DEVICES={visible}.",
        ],
        [],
        {"idle_gpus": len(idle), "working_gpus": len(working)},
        devices=[view.id for view in idle],
    )


RULE = Rule(
    "unused-gpu",
    "Some GPUs hold memory and get no work",
    problem="Some GPUs hold the job's memory and do nothing, while another works.",
    evidence="Utilisation of 2% or less beside 10% or more, with one process on both. Without a "
    "list of processes, a quarter of the idle GPU's memory must be in use.",
    remedy="Start one process for each GPU, or hide the others with `CUDA_VISIBLE_DEVICES`.",
    check_machine=check,
    comes_first=True,
)
