"""Matches the driver's GPUs to the job, and sums up what their sensors read while it trained."""

from dataclasses import dataclass, field

import msgspec
import numpy as np

from whyidle.account.dips import Swing, swing_of
from whyidle.account.result import Account
from whyidle.account.track import Track
from whyidle.model.columns import ABSENT, Ints
from whyidle.model.recording import Recording
from whyidle.model.sensors import GpuProcess, GpuSamples, GpuSensors

# The driver averages over a time between these, by product. A short run can only allow the least.
READING_PERIODS_NS = (1_000_000_000, 200_000_000)
FEWEST_READINGS = 3


@dataclass
class GpuView:
    id: str
    gpu: GpuSensors
    samples: GpuSamples  # Those of the steady state, if it has any.
    # None where nothing says which job is meant, or which processes are its own.
    used_by_job: bool | None
    accounts: list[Account] = field(default_factory=list)
    swing: Swing | None = None
    was_read: bool = False  # Whether the driver gave its utilisation, disturbed or not.

    @property
    def utilization(self) -> float | None:
        percent = mean(self.samples.utilization_percent)
        return None if percent is None else percent / 100

    @property
    def memory_share(self) -> float | None:
        used_mib, total_mib = self.samples.memory_mib.max(initial=-1), self.gpu.memory_total_mib
        return int(used_mib) / total_mib if total_mib and used_mib >= 0 else None

    @property
    def computing(self) -> list[GpuProcess]:
        return [each for each in self.gpu.processes or () if each.computes]


def mean(column: Ints) -> float | None:
    known = column[column >= 0]
    return float(known.mean()) if len(known) else None


def gpu_views(recording: Recording, accounts: list[Account]) -> list[GpuView]:
    machine, job = recording.sensors, recording.job
    if machine is None:
        return []
    period_ns = _steady_period(accounts)
    views = []
    for gpu in machine.gpus:
        at_ns = gpu.samples.at_ns
        inside = (at_ns >= period_ns[0]) & (at_ns <= period_ns[1]) if period_ns else at_ns >= 0
        view = GpuView(f"cuda:{gpu.index}", gpu, gpu.samples.take(inside), None)
        if not len(view.samples):
            view.samples = gpu.samples.take(np.arange(len(at_ns))[-1:])
        view.was_read = view.utilization is not None
        view.accounts = [each for each in accounts if _trains_on(each, gpu, len(machine.gpus))]
        for account in view.accounts:
            view.samples = _without_disturbed_readings(view.samples, account)
        if job is not None:
            view.used_by_job = bool(view.accounts) or any(each.is_job for each in view.computing)
        views.append(view)
    if job is not None and job.opened_gpu is not False and not any(v.used_by_job for v in views):
        # In a container the driver gives the host's process ids, which name no process here.
        knows_device = any(each.process.run for each in accounts)
        for view in views:
            strangers = all(each.name for each in view.computing)
            if (view.gpu.processes is None or not strangers) and not knows_device:
                view.used_by_job = None
    _name_apart(views, accounts)
    for view in views:
        if view.used_by_job is not False:
            view.swing = swing_of(view.samples, (view.accounts or accounts)[:1])
    return views


def _steady_period(accounts: list[Account]) -> tuple[int, int] | None:
    for account in accounts:
        if account.process.run is not None and account.steady is not None:
            steps = account.process.run.steps.take(account.steady)
            return int(steps.start_ns[0]), int(steps.end_ns[-1])
    return None


def _without_disturbed_readings(samples: GpuSamples, account: Account) -> GpuSamples:
    """A reading tells of the time before it, which may hold warm-up or our own profiler window."""
    run, steady = account.process.run, account.steady
    if run is None or steady is None:
        return samples
    steps = run.steps.take(steady)
    undisturbed = Track.covering(steps.start_ns, steps.end_ns).holds(1)
    for period_ns in READING_PERIODS_NS:
        clean = undisturbed.between(samples.at_ns - period_ns, samples.at_ns) >= 0.98 * period_ns
        if clean.sum() >= FEWEST_READINGS:
            break
    busy = ("utilization_percent", "sm_percent", "tensor_percent")
    kept = {name: np.where(clean, getattr(samples, name), ABSENT) for name in busy}
    return msgspec.structs.replace(samples, **kept)


def _trains_on(account: Account, gpu: GpuSensors, gpus: int) -> bool:
    if account.process.run is None or not account.device.startswith("cuda:"):
        return account.is_sampled and account.device == f"cuda:{gpu.index}"
    settings, uuid = account.process.run.settings, (gpu.uuid or "").removeprefix("GPU-")
    if settings.device_uuid:
        return settings.device_uuid.removeprefix("GPU-") == uuid
    # CUDA numbers like GPUs as the driver does.
    index = int(account.device.partition(":")[2])
    visible = settings.visible_devices.split(",") if settings.visible_devices else range(gpus)
    named = str(visible[index]).strip() if index < len(visible) else "none"
    return named == str(gpu.index) or (named[:4] == "GPU-" and uuid.startswith(named[4:]))


def _name_apart(views: list[GpuView], accounts: list[Account]) -> None:
    """A GPU that the job trains on keeps CUDA's number for it."""
    taken = {each.device for each in accounts}
    for view in views:
        if view.accounts:
            view.id = view.accounts[0].device
        elif view.id in taken:
            view.id = f"gpu:{view.gpu.index}"
