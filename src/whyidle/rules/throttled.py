from whyidle.account.machine import GpuView, mean
from whyidle.model.sensors import ClockEvent
from whyidle.rules.common.rule import Claim, MachineContext, Rule, numbered

HEAT = ClockEvent.SOFTWARE_THERMAL | ClockEvent.HARDWARE_THERMAL
# Not the power cap: a busy GPU is meant to run at that.
SLOWDOWNS = HEAT | ClockEvent.HARDWARE_SLOWDOWN | ClockEvent.POWER_BRAKE
LEAST_SHARE_OF_READINGS = 0.1


def _slowed_share(view: GpuView, events: int = SLOWDOWNS) -> float:
    known = view.samples.clock_events[view.samples.clock_events >= 0]
    # Some cards keep a thermal flag raised while they rest.
    slowed = ((known & events) != 0) & ((known & ClockEvent.IDLE) == 0)
    return float(slowed.mean()) if len(known) else 0


def check(context: MachineContext) -> Claim | None:
    slowed = [view for view in context.job_views if _slowed_share(view) >= LEAST_SHARE_OF_READINGS]
    if not slowed:
        return None
    worst = max(slowed, key=_slowed_share)
    share, is_heat = _slowed_share(worst), _slowed_share(worst, HEAT) > 0
    samples = worst.samples.take(
        (worst.samples.clock_events > 0) & ((worst.samples.clock_events & SLOWDOWNS) != 0)
    )
    clock_mhz, heat_c, full_mhz = (
        mean(samples.clock_mhz),
        mean(samples.temperature_c),
        worst.gpu.max_clock_mhz,
    )
    reason = "heat" if is_heat else "power or a hardware fault"
    message = f"The driver slows {numbered(slowed)} down for {reason}"
    message += f" in {share:.0%} of the readings" * (len(worst.samples) > 1)
    message += f", at {heat_c:.0f} °C" if is_heat and heat_c else ""
    message += f": {clock_mhz:,.0f} of {full_mhz:,} MHz." if clock_mhz and full_mhz else "."
    lost = (
        share * (1 - clock_mhz / full_mhz) * (worst.utilization or 0)
        if clock_mhz and full_mhz
        else 0
    )
    return Claim(
        message,
        [
            "Check its fans, the dust and the airflow around it."
            if is_heat
            else "Check the power supply and its cables, and the system's log for Xid errors."
        ],
        [],
        {"share_of_readings": round(share, 2), "clock_mhz": clock_mhz, "temperature_c": heat_c},
        estimate=lost if lost > 0 else None,
        devices=[view.id for view in slowed],
    )


RULE = Rule(
    "throttled",
    "The GPU is being slowed down by its driver",
    problem="The driver lowers the GPU's clock because of heat, power supply or a hardware fault.",
    evidence="A thermal, hardware or power-brake flag in a tenth of the readings. The idle flag "
    "and the power cap are no faults. The loss is estimated from the clock.",
    remedy="Better cooling, or a sound power supply.",
    check_machine=check,
)
