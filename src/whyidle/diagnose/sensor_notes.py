"""What the sensors show and cannot show, in sentences."""

from collections.abc import Iterator

from whyidle.account.machine import GpuView
from whyidle.model.sensors import CpuSplit, Machine
from whyidle.rules.common.rule import MachineContext, numbered

NOTICEABLE_IO_WAIT_PERCENT = 5
LEAST_NAMED_DIPS = 0.15
NEARLY_FULL = 0.97


def sensor_notes(context: MachineContext) -> Iterator[str]:
    machine, load = context.recording.sensors, context.load
    if load and load.is_crowded_out:
        yield (
            f"Other processes used {load.others_cores:.1f} of the job's {load.usable_cores:g} "
            "cores, and it had to wait for them. Its times are longer than on a quiet machine."
        )
    if machine is None:
        return
    expects_gpu = any(each.on_gpu or each.process.attached for each in context.accounts)
    if machine.driver_error and (
        expects_gpu or machine.gpus or "installed" not in machine.driver_error
    ):
        yield f"GPU readings are absent. About NVIDIA's driver: {machine.driver_error}."
    views = context.job_views or context.views
    if lost := [view for view in views if view.gpu.was_lost]:
        yield f"{numbered(lost)} dropped off the bus. Readings from then on are absent."
    unread = [view for view in views if not view.was_read and view not in lost]
    if partitioned := [view for view in unread if view.gpu.mig]:
        yield f"{numbered(partitioned)}: under MIG the driver reports no utilisation."
    if others := [view for view in unread if not view.gpu.mig]:
        yield (
            f"{numbered(others)}: no utilisation was reported, as under MIG or WSL, on some cards, "
            "or in cut text. Absent is not 0%."
        )
    if not machine.is_text and any(view.used_by_job is None for view in context.views):
        yield (
            "The driver's process ids match none of the job's, as in a container, so these "
            "readings may include other work."
        )
    if swinging := [view for view in context.job_views if view.swing]:
        yield _swing(swinging[0], machine.is_text)
    if machine.is_text:
        yield from _text_notes(machine, context.views)


def _swing(view: GpuView, is_text: bool) -> str:
    assert view.swing is not None
    swing = view.swing
    text = f"{numbered([view])} swings between {swing.low_percent}% and {swing.high_percent}%."
    named = [
        f"{name} ({share:.0%} of them)"
        for name, share in swing.coincides.items()
        if share >= LEAST_NAMED_DIPS
    ]
    if named:
        return f"{text} The dips coincide with {' and '.join(named)}."
    if is_text:
        return f"{text} A log cannot show what the job did in the dips."
    return f"{text} The dips coincide with nothing that was recorded."


def _text_notes(machine: Machine, views: list[GpuView]) -> Iterator[str]:
    if views:
        one = all(len(view.samples) <= 1 for view in views)
        yield (
            "Utilisation is the share of time in which any kernel ran. "
            + ("One snapshot covers a second at most, and" if one else "It")
            + " cannot show why a GPU is idle, or how well a busy one is used."
        )
    if full := [view for view in views if (view.memory_share or 0) >= NEARLY_FULL]:
        yield f"{numbered(full)}: memory is nearly full, which is no sign of load."
    if machine.top:
        yield from _top_notes(CpuSplit.mean(machine.top))
    if machine.iostat:
        text = "iostat's first block is an average since boot, and says nothing about the job"
        if len(machine.iostat) == 1:
            yield f"{text}. Use iostat -x 2 3, and read the last."
        else:
            yield f"{text}. The later ones show {_io_wait(CpuSplit.mean(machine.iostat[1:]))}."


def _io_wait(split: CpuSplit) -> str:
    amount = f"({split.io_wait_percent:.1f}%)"
    if split.io_wait_percent >= NOTICEABLE_IO_WAIT_PERCENT:
        return f"I/O wait {amount}, so something on this machine waits for a disk"
    if split.io_wait_percent >= 0.5:
        return f"a little I/O wait {amount}, which on many cores can be several blocked workers"
    return f"no I/O wait {amount}, so a local disk is unlikely to be the limit"


def _top_notes(top: CpuSplit) -> Iterator[str]:
    yield f"top shows {_io_wait(top)}."
    busy = 100 - top.idle_percent - top.io_wait_percent
    if busy > 85:
        yield f"top shows {busy:.0f}% of all cores busy, so the job may be short of them."
    else:
        yield (
            f"top's {busy:.0f}% busy is an average over all cores, so one busy core may still be "
            "the limit. A core at 100% would not prove that, since CUDA spins while it waits."
        )
