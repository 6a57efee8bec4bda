"""What a step is, where its computing goes, a run's phases and its start-up, in words."""

from whyidle.model.report import Compute, Line, Report, Share
from whyidle.reports.text import number, short_path

MOST_PHASES = 6
LONGEST_NAME, LONGEST_CODE = 48, 36
LEAST_STARTUP_SHARE, LEAST_STARTUP_S, LEAST_PART_S = 0.25, 2.0, 0.05
CHANGES = {
    "model": "a new model",
    "process": "a new process",
    "trained weights": "other weights are trained",
    "batch size": "a new batch size",
    "pace": "a new pace",
}


def counts_text(report: Report) -> str:
    """Such as '120 updates of 4 batches of 8'."""
    rates = report.throughput
    nouns = {"update": "update", "call": "model call", "token": "decoding step", None: "step"}
    text = f"{rates.steps:,} {nouns[rates.step]}{'s' * (rates.steps != 1)}"
    if len(report.phases) > 1:
        return f"{text} in {len(report.phases)} phases"
    if not rates.batch_size:
        return text
    batches = rates.batches_per_step or 1
    text += f" of {batches:g} batches" * (batches != 1) + f" of {rates.batch_size:,g}"
    text += " samples" * (batches == 1) if rates.batch_size != 1 else " sample"
    return text + " a rank" * (len({each.rank for each in report.devices if each.ledger}) > 1)


def compute_lines(report: Report) -> list[str]:
    compute = report.compute
    if compute is None:
        return []
    passes = [Share(name, ms) for name, ms in (compute.passes_ms or {}).items()]
    rows = [
        f"{title:<10} " + " · ".join(f"{share_name(s)} {number(s.ms)} ms" for s in shares[:3])
        for title, shares in (
            ("Passes", passes),
            ("Modules", compute.modules),
            ("Operators", compute.operators),
        )
        if shares
    ]
    for title, each in zip(("Lines", ""), compute.lines, strict=False):
        code = each.place.code or ""
        code = code if len(code) <= LONGEST_CODE else f"{code[: LONGEST_CODE - 1]}…"
        rows.append(f"{title:<10} {line_name(each)} {number(each.ms)} ms  {code}")
    return rows + capacity_lines(compute) + compute.advice


def line_name(line: Line) -> str:
    return f"{short_path(line.place.file)}:{line.place.line}"


def share_name(share: Share) -> str:
    name = share.name.removeprefix("void ")
    if len(name) > LONGEST_NAME:  # Paths differ at their end, and kernels at their start.
        is_path = share.kind or "/" in name
        name = f"…{name[1 - LONGEST_NAME :]}" if is_path else f"{name[: LONGEST_NAME - 1]}…"
    return f"{name} ({share.kind})" if share.kind and share.kind != share.name else name


def capacity_lines(compute: Compute) -> list[str]:
    rows, peak, whole = [], compute.peak_memory_bytes, compute.memory_bytes
    if peak:
        room = (
            f" of {number(whole / 2**30)} GiB, so {1 - peak / whole:.0%} is free"
            if whole
            else " GiB"
        )
        rows.append(f"Memory     peaks at {number(peak / 2**30)}{room}")
    if speed := compute.flops_per_s:
        amount = f"{number(speed / 1e12)} T" if speed >= 1e12 else f"{number(speed / 1e9)} G"
        rows.append(f"Speed      {amount}FLOP/s")
        if most := compute.peak_flops_per_s:
            share = f"{speed / most:.0%}" if speed >= 0.01 * most else "under 1%"
            rows[-1] += f", {share} of this GPU's 16-bit peak"
    return rows


def phase_lines(report: Report) -> list[str]:
    rows = []
    for place, phase in enumerate(report.phases if len(report.phases) > 1 else (), 1):
        facts = [
            f"{phase.steps:,} steps" + (f" of {phase.batch_size:g}" if phase.batch_size else "")
        ]
        facts += [f"{number(phase.step_ms)} ms a step"] if phase.step_ms else []
        facts += [f"{number(phase.samples_per_s)} samples/s"] if phase.samples_per_s else []
        facts.append(phase.verdict + " (reported here)" * phase.is_reported)
        began = f", {CHANGES.get(phase.change, phase.change)}" if phase.change else ""
        if place <= MOST_PHASES or phase.is_reported:
            rows.append(f"Phase {place}{began}: {' · '.join(facts)}")
    if more := len(report.phases) - len(rows) if rows else 0:
        rows.append(f"And {more} more (see -o report.json).")
    return rows


def startup_lines(report: Report) -> list[str]:
    """Only where it is much of the job."""
    startup, whole_s = report.startup, report.throughput.startup_s or 0
    steps_s = sum((each.steps or 0) * (each.step_ms or 0) for each in report.phases) / 1e3
    if not startup or whole_s < max(LEAST_STARTUP_S, LEAST_STARTUP_SHARE * (whole_s + steps_s)):
        return []
    parts = [f"{part} {s:.1f}" for part, s in startup.parts_s.items() if s >= LEAST_PART_S]
    lines = [f"; slowest line {short_path(n.file)}:{n.line}" for n in startup.where[-1:]]
    return [f"Start-up, {whole_s:.1f} s: {', '.join(parts)}{''.join(lines)}"]
