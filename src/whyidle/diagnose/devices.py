"""The report's figures for each device, and for the host."""

from whyidle.account.machine import GpuView, mean
from whyidle.account.result import Account
from whyidle.model import VERSION
from whyidle.model.ledger import Ledger
from whyidle.model.report import DeviceReport, HostReport, LedgerReport, SensorReport
from whyidle.rules.common.rule import MachineContext


def device_reports(context: MachineContext) -> list[DeviceReport]:
    """Other people's GPUs are listed only where the job has none."""
    reports = [
        _of_account(
            account, next((v for v in context.views if any(account is a for a in v.accounts)), None)
        )
        for account in context.accounts
        if account.device
    ]
    return reports + [
        DeviceReport(
            view.id,
            0,
            view.gpu.name,
            _rounded(view.utilization, 4),
            None,
            None,
            None,
            _sensors(view),
        )
        for view in context.job_views or context.views
        if not view.accounts
    ]


def host_report(context: MachineContext) -> HostReport | None:
    load, job = context.load, context.recording.job
    if load is None or job is None:
        return None
    return HostReport(
        usable_cores=load.usable_cores,
        busy_cores=round(load.busy_cores, 2),
        waiting_threads=round(load.waiting_threads, 2),
        io_wait_share=_rounded(load.io_wait_share, 3),
        disk_read_bytes_per_s=_rounded(load.read_bytes_per_s, 0),
        swap_bytes=load.swap_bytes,
        busiest_threads=job.threads,
    )


def _rounded(value: float | None, digits: int) -> float | None:
    return None if value is None else round(value, digits)


def _of_account(account: Account, view: GpuView | None) -> DeviceReport:
    def in_ms(ns: int | None) -> float | None:
        return None if ns is None else ns / 1e6

    return DeviceReport(
        id=account.device,
        rank=account.process.rank,
        name=account.name,
        utilization=_rounded(view.utilization, 4) if view else None,
        activity_ms=in_ms(account.profile.activity_ns),
        activity_span_ms=in_ms(account.profile.activity_span_ns),
        ledger=_ledger(account.ledger, account.profile.steps) if account.ledger else None,
        sensors=_sensors(view) if view else None,
        step_ms=account.throughput.step_ms,
    )


def _ledger(ledger: Ledger, profiled_steps: int) -> LedgerReport:
    causes_ms = {cause.label: ns / 1e6 for cause, ns in sorted(ledger.causes_ns.items())}
    steps = 1 if ledger.per == "step" else profiled_steps or None
    return LedgerReport(ledger.span_ns / 1e6, causes_ms, ledger.per, steps)


def _sensors(view: GpuView) -> SensorReport:
    samples, gpu = view.samples, view.gpu
    sm_percent, tensor_percent = mean(samples.sm_percent), mean(samples.tensor_percent)
    peak_mib = int(samples.memory_mib.max(initial=-1))
    return SensorReport(
        index=gpu.index,
        readings=len(samples),
        used_by_job=view.used_by_job,
        memory_used_mib=peak_mib if peak_mib >= 0 else None,
        memory_total_mib=gpu.memory_total_mib,
        power_w=_rounded(mean(samples.power_w), 1),
        power_limit_w=gpu.power_limit_w,
        clock_mhz=_rounded(mean(samples.clock_mhz), 0),
        temperature_c=_rounded(mean(samples.temperature_c), 1),
        sm_activity=sm_percent and round(sm_percent / 100, 3),
        tensor_activity=tensor_percent and round(tensor_percent / 100, 3),
        compute_processes=None if gpu.processes is None else len(view.computing),
        dips=view.swing.coincides if view.swing else None,
    )


def environment(context: MachineContext) -> dict[str, str]:
    recording = context.recording
    machine, job = recording.sensors, recording.job
    first = recording.processes[0] if recording.processes else None
    names = [view.gpu.name for view in context.views] or [each.name for each in context.accounts]
    cuda = machine.cuda_version if machine else None
    facts = {
        "whyidle": VERSION,
        "Python": first and first.python,
        "framework": first and first.run and first.run.settings.framework,
        "GPU": ", ".join(
            f"{names.count(n)} × {n}".removeprefix("1 × ") for n in dict.fromkeys(names) if n
        ),
        "driver": machine and machine.driver_version,
        "CUDA": cuda and f"up to {cuda[0]}.{cuda[1]}",
        "cores": job and f"{job.usable_cores:g}",
    }
    return {name: value for name, value in facts.items() if isinstance(value, str) and value}
