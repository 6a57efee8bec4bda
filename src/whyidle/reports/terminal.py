"""The one-screen diagnosis."""

from collections.abc import Iterable, Iterator

from rich.text import Text

from whyidle.model.cause import MEANINGS
from whyidle.model.report import (
    Collectives,
    DeviceReport,
    Finding,
    LedgerReport,
    Place,
    Report,
    SensorReport,
)
from whyidle.reports.run_facts import compute_lines, counts_text, phase_lines, startup_lines
from whyidle.reports.text import line, number, printable, short_path, times

LEAST_RANGE = 1.12  # Of an estimate's two ends.
MOST_CAUSES = 4
MOST_FINDINGS = 3
MOST_DEVICES = 8
MOST_OTHER_JOBS = 3
NEARLY_FULL = 0.9
SMALLEST_CAUSE = 0.03
BAR_WIDTH = 30
UNFAMILIAR = ("dispatch", "queued", "sync", "allocator", "rollout", "unexplained")
RATE_NAMES = ("environment step", "sequence")


def report_parts(report: Report, bar: str, trials: Iterable[Text] = ()) -> Iterator[Text]:
    yield line(report.summary, "bold")
    if report.files:
        yield line(
            f"Of {len(report.other_jobs) + 1} jobs here, this is the one in {files_text(report)}."
        )
    devices = [device for device in report.devices if device.ledger]
    shown = shown_device(report)
    if facts := facts_of(report, shown):
        yield line(" · ".join(facts), "dim")
    if report.verdict == "hang" and report.findings[0].where:
        yield Text()
        yield from _finding(1, report.findings[0], 1)
        yield from (Text(), line(f"Next: {report.next}"))
        return
    if shown and shown.ledger and (not report.sampled or len(shown.ledger.causes_ms) > 1):
        yield Text()
        if caption := ledger_caption(report, shown):
            yield line(caption, "dim", 2)
        yield from _ledger(shown.ledger, bar)
    if len(devices) > 1:
        yield line(_other_devices(devices), "dim", 2)
    if split := [each.collectives for each in devices if each.collectives]:
        yield line(_collectives(split), "dim", 2)
    computing = [] if report.findings else compute_lines(report)
    for rows in (computing, phase_lines(report), startup_lines(report), sensor_lines(report)):
        yield from [Text()] * bool(rows)
        yield from (line(row, indent=2) for row in rows)
    for position, finding in enumerate(report.findings[:MOST_FINDINGS], 1):
        yield Text()
        yield from _finding(position, finding, len({device.rank for device in devices}))
    yield from trials
    footer = [f"Note: {note}" for note in report.notes]
    footer += [
        f"Another job, in {files_text(each)}: {each.summary}"
        for each in report.other_jobs[:MOST_OTHER_JOBS]
    ]
    if len(report.other_jobs) > MOST_OTHER_JOBS:
        footer.append(f"And {len(report.other_jobs) - MOST_OTHER_JOBS} more (see -o report.json).")
    if what_if := what_if_text(report):
        footer.insert(0, what_if)
    if ceiling := ceiling_text(report):
        footer.insert(0, ceiling)
    if report.would_not_help:
        footer.insert(0, f"Would not help: {'; '.join(report.would_not_help)}.")
    if folded := report.findings[MOST_FINDINGS:]:
        footer.insert(0, f"Also: {', '.join(each.rule for each in folded)} (see -o report.json).")
    if report.next:
        footer.append(f"Next: {report.next}")
    if footer:
        yield Text()
        yield from map(line, footer)


def files_text(report: Report) -> str:
    more = len(report.files) - 1
    return short_path(report.files[0]) + f" and {more:,} more" * bool(more)


def ceiling_text(report: Report) -> str | None:
    ceiling, parts = report.ceiling, []
    if ceiling is None or not report.findings:
        return None
    busy = ceiling.busy_then if (ceiling.busy_then or 1) < NEARLY_FULL else None
    if ceiling.at_most and len(report.findings) > 1:
        with_gpu = f", with the GPU {busy:.0%} busy" if busy else ""
        bound = "at most" if all(each.is_ceiling for each in report.findings) else "an estimated"
        parts.append(f"Without all of these: {bound} {times(ceiling.at_most)} faster{with_gpu}.")
    elif busy:
        parts.append(f"Without it, the GPU would be about {busy:.0%} busy.")
    if ceiling.busy_at_most and ceiling.busy_at_most < NEARLY_FULL:
        parts.append(
            "Even an infinitely fast CPU would keep the GPU only "
            f"{ceiling.busy_at_most:.0%} busy, with this model and batch size."
        )
    return " ".join(parts)


def shown_device(report: Report) -> DeviceReport | None:
    return None if report.shown_device is None else report.devices[report.shown_device]


def ledger_caption(report: Report, device: DeviceReport) -> str | None:
    """Where the bars are not simply the step of the line above them."""
    assert device.ledger is not None
    step_ms, own_ms = report.throughput.step_ms, per_step_ms(device.ledger)
    judged = [each for each in report.devices if each.ledger]
    if len(judged) == 1 and (not step_ms or abs(own_ms / step_ms - 1) < 0.01):
        return None
    is_ranked = len({each.rank for each in judged}) > 1
    who = f"Rank {device.rank}" if is_ranked else device.id
    over = "of the trace" if device.ledger.steps is None else "a step"
    over += ", from its first kernel to its last" * (
        device.ledger.per == "trace" and device.id != "cpu"
    )
    return f"{who}: {number(own_ms)} ms {over}"


def per_step_ms(ledger: LedgerReport) -> float:
    return ledger.span_ms / (ledger.steps or 1)


def sensor_lines(report: Report) -> list[str]:
    rows = [_sensor_line(each, each.sensors) for each in report.devices if each.sensors]
    if len(rows) > MOST_DEVICES:
        rows[1:] = [f"and {len(rows) - 1:,} more GPUs"]
    if report.host and (rows or report.sampled):
        host = report.host
        facts = [f"Host: {host.busy_cores:.1f} of {host.usable_cores:g} cores busy"]
        facts += [f"busiest thread {each.cores:.0%}" for each in host.busiest_threads[:1]]
        if host.disk_read_bytes_per_s:
            facts.append(f"reads {number(host.disk_read_bytes_per_s / 1e6)} MB/s")
        rows.append(" · ".join(facts))
    return rows


def _sensor_line(device: DeviceReport, sensors: SensorReport) -> str:
    def of(value: float | None, limit: int | None, unit: str) -> str | None:
        return None if value is None else f"{value:,.0f}{f' of {limit:,}' if limit else ''} {unit}"

    def percent(value: float | None, what: str) -> str | None:
        return None if value is None else f"{value:.0%} {what}"

    facts = (
        device.name,
        percent(device.utilization, "busy") or "utilisation absent",
        percent(sensors.sm_activity, "of SMs"),
        percent(sensors.tensor_activity, "Tensor Cores"),
        of(sensors.memory_used_mib, sensors.memory_total_mib, "MiB"),
        of(sensors.power_w, sensors.power_limit_w, "W"),
        "not the job's" if sensors.used_by_job is False else None,
    )
    return f"GPU {sensors.index}: {' · '.join(filter(None, facts))}"


def _computing(device: DeviceReport) -> float:
    return device.ledger.causes_ms.get("compute", 0) / device.ledger.span_ms if device.ledger else 0


def facts_of(report: Report, device: DeviceReport | None) -> list[str]:
    rates = report.throughput
    facts = [
        f"{number(value)} {unit}"
        for value, unit in (
            (rates.step_ms, "ms a step"),
            (
                rates.samples_per_s,
                f"{rates.sample}s/s" if rates.sample in RATE_NAMES else "samples/s",
            ),
            (rates.tokens_per_s, "tokens/s"),
        )
        if value
    ]
    if device and not report.sampled:
        facts.append(device.name or device.id)
    if rates.steps:
        facts.append(counts_text(report))
    if rates.startup_s:
        facts.append(f"{rates.startup_s + (rates.warmup_s or 0):.1f} s to start and warm up")
    return facts


def _ledger(ledger: LedgerReport, bar: str) -> Iterator[Text]:
    shares = {cause: ms / ledger.span_ms for cause, ms in ledger.causes_ms.items()}
    ranked = sorted(shares.items(), key=lambda item: (item[0] != "compute", -item[1]))
    rows = [row for row in ranked if row[1] >= SMALLEST_CAUSE or row[0] == "compute"][:MOST_CAUSES]
    rest = [row for row in ranked if row not in rows]
    if len(rest) > 1:
        rest = [(f"{len(rest)} others", sum(share for _, share in rest))]
    rows += [row for row in rest if row[1] >= 0.005]
    width = max(len(label) for label, _ in rows)
    for label, share in rows:
        filled = round(share * BAR_WIDTH)
        yield Text.assemble(
            f"  {label:<{width}}  ",
            (bar[0] * filled, "green" if label == "compute" else "yellow"),
            (bar[1] * (BAR_WIDTH - filled), "dim"),
            f" {share:>4.0%} {number(share * per_step_ms(ledger)):>6} ms",
            (f"  {MEANINGS[label]}" if label in UNFAMILIAR else "", "dim"),
            no_wrap=True,
        )


def _other_devices(devices: list[DeviceReport]) -> str:
    if not all(device.ledger and "compute" in device.ledger.causes_ms for device in devices):
        return f"{len(devices)} devices in all."
    if len(devices) > MOST_DEVICES:
        shares = sorted(map(_computing, devices))
        return f"Computing, on {len(devices):,} devices: {shares[0]:.0%} to {shares[-1]:.0%}"
    one_process = len({device.rank for device in devices}) == 1
    listed = [
        f"{device.id if one_process else f'rank {device.rank}'} {_computing(device):.0%}"
        for device in devices
    ]
    return f"Computing: {', '.join(listed)}"


def _collectives(split: list[Collectives]) -> str:
    waits_ms = [each.waiting_ms for each in split]
    text = f"Collectives: ranks wait {number(min(waits_ms))} to {number(max(waits_ms))} ms a step"
    transfers_ms = [each.transfer_ms for each in split if each.transfer_ms is not None]
    return text + (
        f", and transfer for {number(sum(transfers_ms) / len(transfers_ms))}"
        if transfers_ms
        else ""
    )


def gain_text(finding: Finding) -> str:
    most, likely = finding.at_most or 1, 1 / (1 - min(finding.share or 0, 0.999))
    if finding.is_ceiling:
        return f"at most {times(most)} faster without it"
    is_range = finding.estimated and most > LEAST_RANGE * likely and times(most) != times(likely)
    span = f"{times(likely)} to " * is_range
    return f"an estimated {span}{times(most)} faster without it"


def what_if_text(report: Report) -> str | None:
    if (gains := report.what_if) is None:
        return None
    cores = f"; twice the cores {gains.cores_2x:.2f}×" if gains.cores_2x else ""
    return (
        f"What if, by replay: a GPU twice as fast {gains.gpu_2x:.2f}×, of any speed "
        f"{times(gains.gpu_unlimited)}; a CPU twice as fast {gains.cpu_2x:.2f}×{cores}."
    )


def _finding(position: int, finding: Finding, ranks: int) -> Iterator[Text]:
    title = f"{position}. {finding.rule}"
    if finding.at_most:
        title += f" · {gain_text(finding)}"
    if 1 < ranks != len(finding.ranks) <= MOST_DEVICES:
        title += f" · rank {', '.join(map(str, finding.ranks))}"
    yield line(title, "bold")
    most = MOST_DEVICES if "still_s" in finding.evidence else 2 if position == 1 else 1
    timed = [place for place in finding.where if place.role == "time"][:most]
    others = [place for place in finding.where if place.role != "time"]
    for place in timed + others[: 1 if timed else 2]:
        yield place_line(place)
    yield line(finding.message, indent=3)
    for advice in finding.advice[: 3 if position == 1 else 1]:
        yield line(advice, indent=3)


def place_line(place: Place) -> Text:
    return Text.assemble(
        "   from " if place.role == "caller" else "   ",
        (printable(f"{short_path(place.file)}:{place.line}"), "cyan"),
        "  " + printable(place.code or place.function),
        no_wrap=True,
    )
