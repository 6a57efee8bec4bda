"""What is left to gain where the device is busy: its computing, and its memory."""

from collections import defaultdict

import numpy as np

from whyidle.account.compute import OUTSIDE, breakdown_of
from whyidle.account.flops import flops_in, peak_flops_per_s
from whyidle.account.result import LineWeights
from whyidle.account.trace import step_marks
from whyidle.model.cause import Cause
from whyidle.model.recording import Phase
from whyidle.model.report import Compute, Line, Place
from whyidle.model.stacks import Frame
from whyidle.model.timeline import Timeline
from whyidle.rules.common.rule import DeviceContext

LEAST_DOMINANT_SHARE = 0.3
LEAST_OPTIMIZER_SHARE = 0.2
MOST_LINES = 8
MOST_MEMORY_SHARE = 0.45
LOW_FLOPS_SHARE = 0.3


def compute_of(context: DeviceContext) -> Compute | None:
    account, timeline, ledger = context.account, context.timeline, context.account.ledger
    if timeline is None or ledger is None or not account.profiled or account.profile.doubts:
        return None
    steps = 1 if ledger.per == "step" else account.profile.steps or 1
    compute_ms = ledger.causes_ns.get(Cause.COMPUTE, 0) / 1e6 / steps
    if not (breakdown := compute_ms and breakdown_of(account, timeline, compute_ms)):
        return None
    settings, memory = context.settings, context.run and context.run.memory
    peak_bytes = int(memory.host_bytes.max()) if memory and not account.on_gpu else None
    compute = Compute(
        *breakdown[:3], settings.reserved_bytes or peak_bytes, settings.memory_bytes, None, None, []
    )
    compute.lines = _heaviest_lines(context, breakdown.lines_ms)
    if (
        account.on_gpu
        and account.throughput.step_ms
        and (flops := _flops_per_step(context, timeline))
    ):
        compute.flops_per_s = flops / account.throughput.step_ms * 1e3
        compute.peak_flops_per_s = peak_flops_per_s(account.name)
    compute.advice = _advice(context, compute, compute_ms)
    return compute


def _heaviest_lines(context: DeviceContext, lines_ms: LineWeights) -> list[Line]:
    """Add up each line of the user's own with all that it calls in libraries."""
    stacks = context.recording.stacks
    totals: dict[Frame, float] = defaultdict(float)
    for stack, ms in lines_ms.items():
        frames = [each for each in stacks.walk(stack) if each.is_worth_naming]
        for frame in ([each for each in frames if each.origin == "user"] or frames)[:1]:
            totals[frame] += ms
    return [
        Line(Place(each.file, each.line, each.code, each.function, "time"), round(ms, 4))
        for each, ms in sorted(totals.items(), key=lambda pair: -pair[1])[:MOST_LINES]
    ]


def _flops_per_step(context: DeviceContext, timeline: Timeline) -> float | None:
    """By the host's steps, which the device's lag behind."""
    if context.run is None:
        marks_ns = step_marks(timeline)
    else:
        profiled = context.run.steps.take(context.run.steps.phase == Phase.PROFILED)
        marks_ns = np.append(profiled.start_ns[:1], profiled.end_ns)
    flops = flops_in(timeline, int(marks_ns[0]), int(marks_ns[-1])) if len(marks_ns) > 1 else None
    return flops and flops / (len(marks_ns) - 1)


def _advice(context: DeviceContext, compute: Compute, compute_ms: float) -> list[str]:
    advice, settings = [], context.settings
    for first in [each for each in compute.modules[:1] if each.kind]:
        if first.ms >= LEAST_DOMINANT_SHARE * compute_ms:
            is_the_limit = context.account.share(Cause.COMPUTE) > 1 / 2
            so = ", so a cheaper one there gains most" * is_the_limit
            advice.append(f"{first.name} does {first.ms / compute_ms:.0%} of the computing{so}.")
    for outside in (each for each in compute.modules[:1] if each.name == OUTSIDE):
        advice.append(f"{outside.ms / compute_ms:.0%} of the computing is outside any module.")
    updating_ms = (compute.passes_ms or {}).get("optimizer", 0)
    if updating_ms >= LEAST_OPTIMIZER_SHARE * compute_ms and not settings.fused_optimizer:
        fused = context.phrase("fused_optimizer=true", "fused=True in the optimizer")
        advice.append(
            f"The optimizer does {updating_ms / compute_ms:.0%} of the computing. Try {fused}."
        )
    has_room = (compute.peak_memory_bytes or 0) < MOST_MEMORY_SHARE * (compute.memory_bytes or 0)
    if has_room and (compute.flops_per_s or 0) < LOW_FLOPS_SHARE * (compute.peak_flops_per_s or 0):
        advice.append("Memory has room for twice the batch, which may use the GPU better.")
    return advice
