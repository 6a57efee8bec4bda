"""Counts a step's floating-point operations from its operators' shapes."""

import math
import re
from collections import Counter

from whyidle.model.columns import ABSENT
from whyidle.model.timeline import HostKind, Timeline

Shapes = list[list[int]]
# Dense TFLOP/s in 16 bits with 32-bit sums, from the makers' data sheets. The first match holds.
PEAK_TFLOPS = {
    r"V100-PCIE": 112,
    r"V100-SXM\d": 125,
    r"T4": 65,
    r"A[18]00": 312,
    r"A10": 125,
    r"A10G": 70,
    r"A40": 150,
    r"L4": 121,
    r"L40": 181,
    r"L40S": 362,
    r"H[18]00 PCIe": 756,
    r"H[128]00 NVL": 835,
    r"H100.*HBM3|H100.SXM\d?|H200|H800": 989,
    r"B200": 2250,
    r"RTX 2080 Ti": 54,
    r"RTX 3080(?! Ti)": 60,
    r"RTX 3090(?! Ti)": 71,
    r"RTX 4080(?! SUPER)": 98,
    r"RTX 4090(?! D)": 165,
    r"RTX 5090(?! D)": 210,
    r"MI300X": 1307,
}
# A MIG instance or a vGPU has a part of its card, and a laptop's chip only shares the name.
_PART_OF_A_CARD = re.compile(r"MIG|GRID|Laptop|-\d+(-\d+)?[ABCQ]$")
_UNCOUNTED = re.compile(
    r"aten::(lstm|gru|rnn_\w+|conv_transpose\dd)$|Compiled|_scaled_mm|_grouped_mm"
)
_ATTENTION = re.compile(r"aten::_scaled_dot_product_(flash|efficient|cudnn)_attention(_backward)?$")


def peak_flops_per_s(gpu: str | None) -> float | None:
    if not gpu or _PART_OF_A_CARD.search(gpu):
        return None
    peaks = (n for name, n in PEAK_TFLOPS.items() if re.search(rf"\b({name})\b", gpu, re.I))
    return next((1e12 * each for each in peaks), None)


def flops_in(timeline: Timeline, from_ns: int, to_ns: int) -> float | None:
    """Of matrix products, convolutions and attention. None if some of those cannot be counted."""
    host = timeline.host
    host = host.take((host.start_ns >= from_ns) & (host.start_ns < to_ns))
    if not timeline.input_shapes or HostKind.GRAPH_LAUNCH in host.kind:
        return None
    calls = Counter(zip(host.name.tolist(), host.shape.tolist(), strict=True))
    names = {timeline.names[name] for name, _ in calls}
    # Only its backward pass shows how large a convolution's result is.
    if any(map(_UNCOUNTED.search, names)) or ("aten::convolution" in names) > (
        "aten::convolution_backward" in names
    ):
        return None
    total = 0.0
    for (name, shape), count in calls.items():
        if shape != ABSENT:
            total += count * _flops(timeline.names[name], timeline.input_shapes[shape])
    return total or None


def _flops(name: str, shapes: Shapes) -> float:
    if len(shapes) < 2:
        return 0
    if name in ("aten::mm", "aten::bmm", "aten::addmm", "aten::baddbmm"):
        left, right = shapes[-2:] if "add" in name else shapes[:2]
        return 2 * math.prod(left) * right[-1]
    if name == "aten::convolution_backward" and len(shapes) == 3:  # With its forward pass.
        return 6 * math.prod(shapes[0]) * math.prod(shapes[2][1:])
    if (match := _ATTENTION.match(name)) and len(shapes[-1]) > 1:
        return (8 if match[2] else 4) * math.prod(shapes[0]) * shapes[-1][-2]
    return 0
