from whyidle.checkup import remedies
from whyidle.model.cause import Cause
from whyidle.rules.common import cpu_operations
from whyidle.rules.common.rule import Claim, MachineContext, Rule

# An attached process that does next to nothing is not training anywhere.
LEAST_BUSY_CORES = 0.3
# CUDA's own context takes about this much on the oldest GPUs, and more on the others.
LEAST_MODEL_MIB = 100


def check(context: MachineContext) -> Claim | None:
    job, machine = context.recording.job, context.recording.sensors
    if job is None:
        return _from_text(context)
    if machine is None or not context.views or not context.accounts:
        return None
    if any(each.on_gpu and each.process.run for each in context.accounts):
        return None
    # A GPU that the job holds may still be given no work.
    if any(view.utilization != 0 for view in context.views if view.used_by_job is not False):
        return None
    gpu, run = context.views[0].gpu, context.accounts[0].process.run
    seen = f"The driver sees {gpu.name or 'a GPU'}, and the job does not use it"
    check_it = "whyidle check --python PYTHON, with the job's interpreter"
    if run is None:
        if context.load is None or context.load.busy_cores < LEAST_BUSY_CORES:
            return None
        ledger = context.accounts[0].ledger
        # A job that holds the GPU and spends its time on input or saving is starved, not absent.
        if context.job_views and ledger and ledger.share(Cause.UNEXPLAINED) < 0.5:
            return None
        return _claim(context, f"{seen}.", f"To learn why, run {check_it}.", "unknown")
    settings, build = run.settings, remedies.version_of(run.settings.cuda_build)
    install = remedies.torch_command("pip", machine, [])
    if settings.graph_runtime:
        is_jax = (settings.framework or "").startswith("jax")
        install = "pip install -U 'jax[cuda12]'" if is_jax else f"run {check_it}, for the command."
    if not settings.gpu_build:
        reason = f"{settings.framework} is a CPU-only build"
        return _claim(
            context, f"{seen}: {reason}.", f"Install a CUDA build: {install}", "cpu-build"
        )
    if hidden := remedies.hiding(settings.visible_devices, machine):
        return _claim(context, f"{seen}: {hidden}.", remedies.UNHIDE, "hidden-devices")
    if too_old := remedies.driver_shortfall(build, machine):
        advice = f"Update the driver, or install a build that fits it: {install}"
        return _claim(context, f"{seen}: {too_old}.", advice, "driver-too-old")
    if settings.graph_runtime:
        reason = f"{settings.framework} found no GPU, or was told to use none"
        return _claim(context, f"{seen}: {reason}.", f"To learn why, run {check_it}.", "unknown")
    claim = _claim(
        context,
        f"{seen}: the model's weights are on the CPU.",
        f'Move the model and each batch with .to("cuda"). If the job tries to, run {check_it}.',
        "model-on-cpu",
    )
    claim.where = context.where(dict.fromkeys(run.training_stacks[:1], 1))
    return claim


def _claim(context: MachineContext, message: str, advice: str, cause: str) -> Claim:
    devices, summary = [view.id for view in context.views], "The job is not using the GPU"
    return Claim(message, [advice], [], {"cause": cause}, devices=devices, summary=summary)


def _from_text(context: MachineContext) -> Claim | None:
    held_mib = [each.memory_mib for view in context.views for each in view.computing]
    is_idle = all(view.utilization == 0 for view in context.views if view.computing)
    if not held_mib or None in held_mib or not is_idle:
        return None
    most_mib = max(filter(None, held_mib), default=0)
    if not 0 < most_mib < LEAST_MODEL_MIB:
        return None
    message = f"The process holds {most_mib} MiB of the GPU, which is too little for a model."
    advice = "Run whyidle check in the job's environment, to see whether it can use the GPU."
    claim = _claim(context, message, advice, "unknown")
    claim.summary = "The job is probably training on the CPU"
    return claim


RULE = Rule(
    "not-on-gpu",
    "computing on the CPU",
    problem="The machine has a GPU, and the job trains on the CPU.",
    evidence="The driver lists a GPU, the job's weights are not on it, and none of the job's "
    "processes gives it work. Or a profile shows the GPU waiting a fifth of the time for "
    "operations that a graph places on the CPU. In pasted text: an idle GPU whose process holds "
    "under 100 MiB.",
    remedy="It depends on the cause: a CPU-only build, hidden devices, an old driver, a missing "
    "library, or a model that was never moved. `whyidle check` tells them apart.",
    check=cpu_operations.check,
    check_machine=check,
    comes_first=True,
)
